"""The tracers that run in the sandbox, on Python 3.9 or later with its standard library."""
