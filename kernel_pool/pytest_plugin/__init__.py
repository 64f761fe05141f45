"""`pytest --kpool`, and the `kernel` fixture.

pytest loads this in every run, so it imports nothing else of ours until one of them is used.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..pool.blocking import Pool
    from ..session.blocking import Session


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kpool", "notebooks on sandboxed kernels")
    group.addoption("--kpool", action="store_true", help="run notebooks as tests")
    group.addoption(
        "--kpool-args",
        action="append",
        default=[],
        metavar="FLAGS",
        help="flags of `kpool run`, as in --kpool-args='--strict --timeout 60'",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "kernel(language='python', **policy): what the `kernel` fixture opens"
    )
    if config.getoption("kpool"):
        from .notebooks import Notebooks

        config.pluginmanager.register(Notebooks(config), "kpool-notebooks")


@pytest.fixture(scope="session")
def _kpool(pytestconfig: pytest.Config) -> Iterator["Pool"]:
    from .notebooks import new_pool

    with new_pool(pytestconfig) as pool:
        yield pool


@pytest.fixture
def kernel(_kpool: "Pool", request: pytest.FixtureRequest) -> Iterator["Session"]:
    """A new sandboxed session. `@pytest.mark.kernel("sql", timeout=5)` chooses another kind."""
    from ..policy import Policy

    marker = request.node.get_closest_marker("kernel")
    changes = dict(marker.kwargs) if marker else {}
    language = changes.pop("language", marker.args[0] if marker and marker.args else "python")
    policy = Policy(**{**dict(_kpool.policy), **changes}) if changes else None
    with _kpool.session(language, policy=policy) as session:
        yield session
