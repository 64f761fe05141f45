"""The sandbox's side of private files. `kernel_pool/workdir/` is the host's side.

`folders` makes and removes a session's private folders, and `transfer` moves files in and out.
A `trial` works in a `mirror` of its current folder, and the `guard` keeps it from other files.
"""
