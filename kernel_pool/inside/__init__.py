"""The code that runs in a sandbox, and the keeper that starts and ends one.

It runs on the user's interpreter (3.9 or later) and needs only ipykernel and its dependencies.
`boot.py` loads it under another name, so every import of a sibling is relative.
"""
