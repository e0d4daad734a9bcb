"""Videos and images for the video VAE."""
