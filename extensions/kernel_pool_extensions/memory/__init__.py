"""A store of code that the verifier has passed, searched by words or by meaning."""

from .api import Memory
from .snippets import Refused, Snippet
