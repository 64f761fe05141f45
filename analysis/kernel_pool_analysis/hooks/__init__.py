"""The hooks `lint`, `types`, `security`, `guard` and `redact`."""
