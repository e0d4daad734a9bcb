"""The `litloom` commands. Each is one typed function, and `litloom.commands.api` has them all.

Nothing is imported here, because `litloom --help` passes through this package and must not wait for torch.
"""
