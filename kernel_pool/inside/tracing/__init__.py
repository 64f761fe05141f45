"""Stops the system calls of a kernel, to record which files it uses or to guard them."""
