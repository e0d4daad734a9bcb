"""Conversations for the intervention policy."""
