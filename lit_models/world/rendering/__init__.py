"""Drawing a model's small, blurred predictions at the cameras' own size, from real pictures."""
