"""The implementations of the `litloom` subcommands."""
