"""Finds a function that fits some examples by searching a grammar. No model is used.

`terms` defines programs, `bank` enumerates them from the operators in `text`, `lists`, `arithmetic`
and `dates`, `search` picks the simplest that fits, and `rendering` writes it out.
"""

from .api import Alternative, Synthesis, from_examples, synthesize
