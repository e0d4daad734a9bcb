"""Scenes with a camera file, and a video or photographs."""
