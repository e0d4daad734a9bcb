"""`rollout`: generating a video from a first frame and controls."""
