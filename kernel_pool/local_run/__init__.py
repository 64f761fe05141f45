"""Finds where the sandbox made a cell behave differently from a local run.

The sandbox reports what a cell looked for in vain and what it saved in its private folders. Only
the host knows what the caller has, so it decides, and none of that enters the sandbox.
"""

from .caller import Caller, folder_for_copies
from .following import LocalRun
