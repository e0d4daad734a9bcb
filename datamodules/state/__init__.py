"""The data of `StateModel`."""
