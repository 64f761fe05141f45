"""The sandboxes. What is listed here is for a package that registers one of its own."""

from .base import CannotStart, Sandbox
from .grants import Grants

__all__ = ["CannotStart", "Grants", "Sandbox"]
