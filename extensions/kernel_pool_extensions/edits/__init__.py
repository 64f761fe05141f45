"""Small edits of Python source that keep its comments and layout, for repair and for mutation."""

from .kinds import Types
from .source import Edit, Source
from .space import Space
