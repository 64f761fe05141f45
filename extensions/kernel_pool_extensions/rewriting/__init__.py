"""Changes to code that need no model: a new name or signature, logging, stubs and handlers."""

from .api import Rewrite, adapt, add
