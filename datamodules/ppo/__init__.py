"""Environments for PPO."""
