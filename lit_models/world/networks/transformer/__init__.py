"""Wan's diffusion transformer, with a KV cache and camera conditioning."""
