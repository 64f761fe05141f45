import asyncio
import os

import pytest

from front_doors import gateway, install, plugin_in
from kernel_pool import provisioner


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return plugin_in(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def kernelspecs(tmp_path_factory, site):
    """The usual four, `ipykernel`, a set with a hook, and one that Jupyter has to launch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_DATA_DIR", str(tmp_path_factory.mktemp("jupyter")))
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        patch.syspath_prepend(site)
        install()
        install("-l", "ipykernel")
        install("-l", "python", "--name", "hooked", "--hook", "watchful", "--max-output", 0.1)
        install("-l", "python", "--name", "alone", "--standalone")
        yield
        home = provisioner._home(os.getpid())
        asyncio.run_coroutine_threadsafe(home.pools.close(), home.loop).result()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / ".git").mkdir()
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory, site):
    """One gateway for all the tests that leave it as they found it."""
    folder = tmp_path_factory.mktemp("gateway")
    for name in ("shared/locked", "seen"):
        (folder / name).mkdir(parents=True)
    flags = ["--hook", "watchful", "--write", "shared", "--read", "shared/locked", "--read", "seen"]
    flags += ["--env", "GIVEN=s3cret", "--timeout", 100, "--origin", "https://kpool.example"]
    with gateway(folder, *flags, env={"PYTHONPATH": str(site)}) as started:
        yield started
