"""The text that stands for a secret."""

from kernel_pool.masking import MASK

__all__ = ["MASK"]
