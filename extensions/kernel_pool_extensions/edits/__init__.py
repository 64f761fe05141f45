"""Lists small edits of Python source, for the repair search and for evolution.

Each edit has a cost, which is low if it undoes a common mistake. A function that takes a `Site` or
a statement yields the edits of one sort, and `Space` collects them. A `budget` is the highest cost
that is wanted. Comments and layout are kept.
"""

from .kinds import Types
from .source import Edit, Source
from .space import Space
