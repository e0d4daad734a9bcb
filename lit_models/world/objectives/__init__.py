"""The losses of a world model, and the passes through a clip that compute them."""
