"""How asking a model fails. No message holds the key."""

from kernel_pool import KernelPoolError


class ModelFailed(KernelPoolError):
    """The endpoint gave no usable reply. Mend it or its settings, or try again later."""


class BudgetSpent(ModelFailed):
    """This piece of work has had all its requests or tokens. Stop, or raise the budget."""


class TryAgain(Exception):
    """One request failed in a way that the next may not. `wait` is what the server asked for."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait
