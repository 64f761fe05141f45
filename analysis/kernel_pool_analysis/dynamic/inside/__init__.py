"""What runs in the sandbox, on Python 3.9 or later and with only its standard library.

These files are sent as text and run in one namespace, after `kernel_pool/inside/kernels/arcs.py`.
So they import one another only for the type checker.
"""
