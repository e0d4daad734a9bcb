"""Reading and writing checkpoints, exports and pretrained weights."""
