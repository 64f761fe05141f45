"""Generation, repair and evolution for kernel-pool. They attach through entry points."""

__all__: list[str] = []
