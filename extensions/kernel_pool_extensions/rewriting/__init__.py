"""Changes to code that need no model: a new name or signature, logging, stubs and handlers."""

from .rewrites import Rewrite, adapt, add
