import asyncio
import os

import pytest

from front_ends import install
from kernel_pool import provisioner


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
        thread = provisioner._kernel_thread(os.getpid())
        asyncio.run_coroutine_threadsafe(thread.pools.close(), thread.loop).result()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / ".git").mkdir()
    return folder
