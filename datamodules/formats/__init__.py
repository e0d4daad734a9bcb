"""Readers of the file formats that several pipelines share: text, images, videos and camera poses."""
