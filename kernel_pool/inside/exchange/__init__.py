"""Moves values between the host and kernels of any language. The host imports the codec too."""


class Unfit(Exception):
    """A value cannot travel, or what arrived is no value. The text says why, and what to do."""
