"""Imports what the kernels do, so that it has bytecode, which a sandbox cannot save.

Compiling a whole environment takes several times as long. Run it with -I, which keeps the folder
of the tests off the path and overrides PYTHONDONTWRITEBYTECODE.
"""

import contextlib
import importlib
import io
import os
import tempfile

MODULES = [
    "ipykernel.debugger",
    "ipykernel.kernelapp",
    "ipykernel_launcher",
    "IPython.core.completerlib",
    "IPython.core.magics.execution",
    "IPython.core.magics.packaging",
    "IPython.extensions.storemagic",
    "tornado.platform.asyncio",
    # These are in some of the environments only.
    "duckdb",
    "ipywidgets",
    "matplotlib.backends.backend_agg",
    "matplotlib.pyplot",
    "matplotlib_inline.backend_inline",
]

with tempfile.TemporaryDirectory() as home, contextlib.redirect_stdout(io.StringIO()):
    os.environ.update(IPYTHONDIR=home, MPLCONFIGDIR=home, PYDEVD_DISABLE_FILE_VALIDATION="1")
    for name in MODULES:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    shell = importlib.import_module("IPython.core.interactiveshell").InteractiveShell
    config = importlib.import_module("traitlets.config").Config(HistoryManager={"enabled": False})
    shell.instance(config=config).run_cell("!true\n1 / 0")  # a traceback has imports of its own
