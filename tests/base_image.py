"""A small image with Python, pip and bash, made of this machine's files, since none can be pulled."""

import glob
import os
import re
import subprocess
import tarfile

import pip

from support import ROOT

PYTHON = "/usr/bin/python3"
PROGRAMS = ["bash", "sh", "env", "cat", "ls", "sleep"]
FOR_WHEELS = ["libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1"]
SETTINGS = ["/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt", "/etc/passwd", "/etc/group"]


def make(api, name, folder):
    code = "import os; print(os.path.dirname(os.__file__))"
    library = subprocess.check_output([PYTHON, "-c", code], text=True).strip()
    programs = [PYTHON, *(f"/usr/bin/{program}" for program in PROGRAMS)]
    modules = glob.glob(f"{library}/lib-dynload/*.so")
    linked = subprocess.run(["ldd", *programs, *modules], capture_output=True, text=True).stdout
    shared = set(re.findall(r"(/\S+) \(0x", linked))
    system = os.path.dirname(next(path for path in shared if "/libc.so" in path))
    shared |= {f"{system}/{each}" for each in [*FOR_WHEELS, "libutil.so.1"]}

    def without_tests(entry):
        return None if re.search(r"/(test|idlelib|config-[^/]*)$", entry.name) else entry

    path = folder / "base.tar"
    with tarfile.open(path, "w", dereference=True) as tar:
        for source in filter(os.path.exists, [*programs, *shared, *SETTINGS, library]):
            tar.add(source, filter=without_tests)
        tar.add("/usr/bin/sh", "/bin/sh")
        tar.add(pip.__path__[0], "/usr/lib/python3/dist-packages/pip")
        tar.add(ROOT / "constraints.txt", "/etc/constraints.txt")
        tar.add(folder, "/tmp", recursive=False)
    changes = [
        "ENV PATH=/usr/local/bin:/usr/bin",
        "ENV PIP_CONSTRAINT=/etc/constraints.txt",
        "VOLUME /data",
        'ENTRYPOINT ["false"]',
    ]
    api.import_image_from_file(str(path), repository=name, changes=changes)
    path.unlink()
