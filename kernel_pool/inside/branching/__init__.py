"""Forks a live kernel, and parts the copy from its parent."""


class Refused(Exception):
    """There will be no branch. The text says why, and what to do."""
