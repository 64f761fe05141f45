"""Opens a session that is ready to run some known Python code quickly, many times over."""

from collections.abc import Sequence

from ..formats import requirements
from ..kernels.languages import PYTHON
from ..policy import Policy
from ..pool.pool import AsyncPool
from ..runner import imports, preloads
from ..session.session import QUEUE_TIMEOUT, AsyncSession


async def session_for(pool: AsyncPool, policy: Policy, sources: Sequence[str]) -> AsyncSession:
    """A new Python session with the packages that the `sources` declare, as `kpool run` makes one.

    The large libraries that they import are loaded already, where a fork of them is safe, and all
    such sessions share that work. Once its kernel has died, its cells fail.
    """
    policy = policy._with_declared(requirements.declared(sources, "python"))
    found = frozenset().union(*(imports.preloadable([source]) for source in sources))
    libraries = tuple(name for name in imports.SAFE_TO_FORK if name in found)
    preload = await preloads.usable(pool._launcher, policy, (libraries,) if libraries else ())
    return await pool._open(PYTHON, policy, QUEUE_TIMEOUT, notebook_preload=preload)
