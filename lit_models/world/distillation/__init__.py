"""Distilling a world model of many sampling steps into one of a few."""
