"""Forks a live kernel, and separates the copy from the original."""


class Refused(Exception):
    """There will be no branch. The text says why, and what to do."""
