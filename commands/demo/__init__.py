"""`demo`: the whole pipeline, from videos to an exported world model."""
