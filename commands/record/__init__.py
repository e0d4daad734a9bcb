"""`record`: playing a gymnasium environment, and writing it as a data set."""
