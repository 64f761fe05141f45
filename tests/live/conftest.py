"""What does not depend on the sandbox is tested in one. tests/guarantees has the rest."""

import pytest

import kernel_pool as kp
from support import PATIENCE


@pytest.fixture
def open_session(pool):
    """Every session that is open at the end of the test is closed, branches too."""

    def open_one(language="python", **policy):
        chosen = kp.Policy(**{"sandbox": pool.policy.sandbox, "timeout": PATIENCE, **policy})
        return pool.session(language, policy=chosen)

    before = set(pool._pool._registry.sessions)
    yield open_one
    for key, session in list(pool._pool._registry.sessions.items()):
        if key not in before:
            pool._portal.wrap(session).close()


@pytest.fixture
def python(open_session):
    return open_session()
