"""The host's side of private files. `inside/workdir/` is the sandbox's side.

`transfer` moves files in or out of a session, and `landing` checks what comes out. `archives` turns
a folder into a tar file and back, and `copies` fills a private folder with chosen files.
A trial's changes to files are its own; `trials` compares and keeps those.
"""
