"""Which earlier frames a chunk is predicted from."""
