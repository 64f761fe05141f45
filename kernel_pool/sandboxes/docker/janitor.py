"""A script that removes a pool's containers when its host dies: `janitor.py LABEL HOST PACKAGES`.

A container ends by itself when its input closes. That misses one that was made but not started,
one that is still importing, and one whose input a fork of the host holds open.
"""

import contextlib
import os
import sys
import threading
import time

_SWEEPS = (0, 2)  # the engine may still be making one that the host had asked for


def main(label: str, host: str, packages: str) -> None:
    reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    reader.start()
    # Windows has no fork, and there a virtual environment's launcher is our parent.
    while reader.is_alive() and (sys.platform == "win32" or os.getppid() == int(host)):
        reader.join(0.2)

    sys.path.append(packages)
    import docker
    from docker.errors import APIError

    api = docker.from_env(use_ssh_client=True).api
    for delay in _SWEEPS:
        time.sleep(delay)
        for container in api.containers(all=True, filters={"label": label}):
            with contextlib.suppress(APIError):
                api.remove_container(container["Id"], force=True, v=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
