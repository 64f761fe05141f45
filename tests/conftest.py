import logging
import os

import pytest
from hypothesis import settings

import kernel_pool as kp
from kernel_pool.machine import cache_folder
from support import FORK_SERVER, PATIENCE, ROOT, SANDBOXES, available

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`-m quick` runs a test in bubblewrap only, since the other sandboxes need more of the host."""
    if config.option.markexpr == "quick":
        cases = ((item, getattr(item, "callspec", None)) for item in items)
        items[:] = [
            item
            for item, case in cases
            if not case or case.params.get("sandbox", "bubblewrap") == "bubblewrap"
        ]


@pytest.fixture(scope="session", autouse=True)
def no_settings_of_the_developer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("KPOOL_", "DOCKER_")) or name in (
                "VIRTUAL_ENV",
                "CONDA_PREFIX",
                "PYTHONPATH",
                "GITHUB_ACTIONS",
                "GITHUB_WORKSPACE",
            ):
                patch.delenv(name)
        # Never the developer's own engine.
        nowhere = f"unix://{tmp_path_factory.getbasetemp()}/no-engine"
        patch.setenv("DOCKER_HOST", os.environ.get("TEST_DOCKER_HOST", nowhere))
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("NPM_CONFIG_USERCONFIG", os.devnull)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        # tests/prepare.sh lists the fonts there. A list that appeared in the middle of a run would
        # change the grants, and with them the template, of every later session.
        patch.setenv("MPLCONFIGDIR", str(ROOT / ".tools" / "fonts"))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def fork_server(no_settings_of_the_developer):
    """Started before any test, since some count this process's children and descriptors."""
    with FORK_SERVER:
        yield


@pytest.fixture(scope="session")
def pool():
    """With no warm kernels, it starts no process behind a test's back."""
    with pytest.MonkeyPatch.context() as patch:
        # The tests go round more kinds of template than a pool keeps.
        patch.setattr("kernel_pool.kernels.family._IDLE_FAMILIES", 32)
        with kp.Pool(kp.Policy(sandbox="bubblewrap", timeout=PATIENCE), warm=0) as shared:
            yield shared


@pytest.fixture(params=SANDBOXES)
def sandbox(request):
    return available(request.param)


@pytest.fixture
def no_sessions_left(pool):
    """Closes every session that the test opened in the shared pool, branches too."""
    sessions = pool._pool._registry.sessions
    before = set(sessions)
    yield
    for key, session in list(sessions.items()):
        if key not in before:
            pool._portal.wrap(session).close()


@pytest.fixture
def open_session(pool, sandbox, no_sessions_left):
    """Opens sessions in each sandbox in turn. A module that needs only one overrides `sandbox`."""

    def open_one(language="python", **policy):
        chosen = kp.Policy(**{"sandbox": sandbox, "timeout": PATIENCE, **policy})
        return pool.session(language, policy=chosen)

    return open_one


@pytest.fixture(scope="module")
def shared_session(pool):
    """Gives a module's tests one session for each sandbox and language, and closes it after them."""
    opened = {}

    def find(sandbox, language="python"):
        if (key := (sandbox, language)) not in opened or opened[key].closed:
            policy = kp.Policy(sandbox=sandbox, timeout=PATIENCE)
            opened[key] = pool.session(language, policy=policy)
        return opened[key]

    yield find
    for session in opened.values():
        session.close()


@pytest.fixture
def python(pool, no_sessions_left):
    return pool.session()


@pytest.fixture
def broken_bubblewrap(tmp_path):
    """As on a host that forbids user namespaces."""
    program = tmp_path / "bin" / "bwrap"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "outside" / "canary.txt"
    path.parent.mkdir()
    path.write_text("tweet")
    return path


@pytest.fixture(autouse=True)
def no_remembered_durations():
    """They are kept by a notebook's code, so another test's could change the order of a run."""
    (cache_folder() / "durations.json").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def logging_as_it_was():
    """A command that a test runs in this process sets up the logger."""
    log = logging.getLogger("kernel_pool")
    handlers, level = log.handlers[:], log.level
    yield
    log.handlers[:] = handlers
    log.setLevel(level)


# These two import late, so that the other tests run without the `server` extra.
@pytest.fixture(scope="session")
def site(tmp_path_factory):
    from front_ends import plugin_in

    return plugin_in(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session")
def server(tmp_path_factory, site):
    """One gateway for all the tests that leave it as they found it."""
    from front_ends import gateway

    folder = tmp_path_factory.mktemp("gateway")
    for name in ("shared/locked", "seen"):
        (folder / name).mkdir(parents=True)
    flags = ["--hook", "watchful", "--write", "shared", "--read", "shared/locked", "--read", "seen"]
    flags += ["--env", "GIVEN=s3cret", "--timeout", 100, "--origin", "https://kpool.example"]
    with gateway(folder, *flags, env={"PYTHONPATH": str(site)}) as started:
        yield started
