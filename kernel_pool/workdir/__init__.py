"""The host's side of private files. `inside/workdir/` is the sandbox's side.

`transfer` moves one file in or out of a session, and `copies` fills a private folder with many.
A trial's changes to files are its own; `trials` compares and keeps those.
"""
