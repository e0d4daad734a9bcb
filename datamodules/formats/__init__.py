"""Readers of the file formats that several pipelines take: text, pictures, videos and camera poses."""
