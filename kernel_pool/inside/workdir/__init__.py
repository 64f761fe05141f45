"""The sandbox's side of private files. `kernel_pool/workdir/` is the host's side.

`folders` makes and removes a session's private folders, and `transfer` moves files in and out,
within the `reach` of its cells. `trees` reads and writes them without following links.
`private` saves and restores them as `snapshots`, and `branches` gives a fork its own.

A `trial` can also change granted folders, so its changes go to a `mirror` until it wins.
`redirects` leads its system calls there, and `keeping` makes the same changes to the real files.
"""
