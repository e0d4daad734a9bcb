"""A frozen language model with a datastore of everything that it has read."""
