"""The training machinery that every pipeline shares."""
