"""The data of `ObjectModel`."""
