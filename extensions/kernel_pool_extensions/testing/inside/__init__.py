"""The part of test generation that runs in the sandbox. `stages.py` is the way in."""
