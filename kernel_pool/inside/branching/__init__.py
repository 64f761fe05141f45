"""Copies a live kernel with its threads, and separates the copy from the original.

The kernel stops its threads and lets the supervisor hold it (`forking`, `holding`, `threads.c`).
The rest runs in the supervisor, which makes system calls in the held process (`held`).
"""


class Refused(Exception):
    """There will be no copy. The text says why, and what to do."""
