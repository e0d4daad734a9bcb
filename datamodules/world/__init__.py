"""Clips of latents for the world model."""
