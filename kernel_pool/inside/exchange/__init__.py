"""Moves values between the host and kernels of any language. The host imports the codec too."""


class Unfit(Exception):
    """A value cannot be sent, or arrived malformed. The message says why, and what to do."""
