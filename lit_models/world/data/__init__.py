"""What a model knows of its data: features, statistics, origin and frozen encoders."""
