"""Documents for the language models."""
