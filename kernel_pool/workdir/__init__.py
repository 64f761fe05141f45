"""The host's side of private files. `inside/workdir/` is the sandbox's side.

`transfer` moves one file in or out of a session, and `copies` fills a private folder with many.
A trial gets its own copy of the current folder as it forks; `trials` compares and keeps those.
"""
