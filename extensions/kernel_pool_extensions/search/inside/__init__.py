"""Runs in the sandbox, on Python 3.9 or later, with the standard library and perhaps pytest."""
