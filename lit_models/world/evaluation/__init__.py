"""Scoring rollouts against held-out video and against baselines."""
