"""Labelled turns for the risk detector."""
