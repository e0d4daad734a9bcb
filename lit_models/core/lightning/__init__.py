"""What litloom needs of Lightning beyond its hooks, and the `Trainer` settings that it refuses."""
