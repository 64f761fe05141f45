"""Static and dynamic analysis for kernel-pool. It attaches through entry points."""

__all__: list[str] = []
