"""A script that removes a pool's containers when its host dies.

A container ends by itself when its input closes. That misses one that was made but not started,
one that is still importing, and one whose input a fork of the host holds open.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from typing import Any

_SWEEPS = (0, 2)  # the engine may still be making one that the host had asked for


def client(version: str, timeout: int) -> Any:
    """The SDK's low-level client. It is here because this script imports nothing of ours."""
    import docker
    from requests.utils import get_environ_proxies

    api = docker.from_env(version=version, timeout=timeout, use_ssh_client=True).api
    # Or REQUESTS_CA_BUNDLE would displace the engine's certificate, and each call would walk the
    # variables, which fails if another thread changes them.
    api.trust_env = False
    if not api.base_url.startswith("http+docker:"):
        api.proxies = get_environ_proxies(api.base_url)
    else:  # it keeps a pool for each address, and closes the oldest while another thread uses it
        adapter: Any = api.get_adapter(address := api.base_url)
        pool_for = adapter.get_connection
        adapter.get_connection = lambda url, proxies=None: pool_for(address, proxies)
    return api


def main(label: str, host: str, packages: str, version: str) -> None:
    # An editor may signal every descendant of the host, and this one must outlast the host.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    reader.start()
    # Windows has no fork, and there a virtual environment's launcher is our parent.
    while reader.is_alive() and (sys.platform == "win32" or os.getppid() == int(host)):
        reader.join(0.2)

    sys.path.append(packages)
    from docker.errors import APIError

    api = client(version, 60)
    for delay in _SWEEPS:
        time.sleep(delay)
        for container in api.containers(all=True, filters={"label": label}):
            with contextlib.suppress(APIError):
                api.remove_container(container["Id"], force=True, v=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
