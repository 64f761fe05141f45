"""Notices, inside a kernel, what would otherwise let a notebook pass with a wrong result.

It only observes. The host decides what fails, and no host name or value comes in for that.
"""
