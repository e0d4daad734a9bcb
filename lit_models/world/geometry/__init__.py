"""Cameras, and moving pictures between their views."""
