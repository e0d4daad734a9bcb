"""`export`: writing a checkpoint as safetensors, and a world model with all that it needs to run."""
