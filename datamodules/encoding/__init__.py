"""The latent cache: its file format, and the data module that streams episodes into it."""
