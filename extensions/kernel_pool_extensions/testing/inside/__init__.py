"""The part of test generation that runs in the sandbox. `launcher.py` is the way in."""
