"""The pool: it hands out sessions, keeps kernels warm, and bounds how many are open."""
