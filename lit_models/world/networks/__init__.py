"""The networks that predict a chunk of frames, and the interface that they share."""
