"""The latent cache: the episodes that fill it, and its files."""
