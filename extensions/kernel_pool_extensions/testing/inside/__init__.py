"""Runs in the sandbox, on the user's interpreter, as a package that `launcher.py` unpacks."""
