"""Makes a Python program that a cell starts note its lookups too, as the kernel does.

This folder is put on `PYTHONPATH`, so any version of Python may run this file. It takes itself off
again, and then runs the `sitecustomize` that it stands in front of.
"""

import contextlib
import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [each for each in sys.path if each != _HERE]
_ours = sys.modules.pop("sitecustomize")
with contextlib.suppress(Exception):
    _package = sys.modules["_kpool_noticing"] = type(sys)("_kpool_noticing")
    _package.__path__ = [os.path.dirname(_HERE)]
    __import__("_kpool_noticing.lookups").lookups.watch_in_child()
try:
    __import__("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _ours
