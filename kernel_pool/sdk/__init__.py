"""What hooks and other extensions may build on."""

from ..masking import mask, secrets_of

__all__ = ["mask", "secrets_of"]
