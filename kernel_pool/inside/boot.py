"""Run `main()` of one module of this package: `python boot.py MODULE [ARG...]`.

The package is loaded under a private name, so that a cell which imports `kernel_pool` gets the
copy in its own environment, or none.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

NAME = "_kpool_inside"
FOLDER = os.path.dirname(os.path.abspath(__file__))


def load(module: str) -> ModuleType:
    """Import a module of this package. The host also has other kernels call this."""
    if NAME not in sys.modules:
        spec = importlib.util.spec_from_file_location(
            NAME, os.path.join(FOLDER, "__init__.py"), submodule_search_locations=[FOLDER]
        )
        assert spec is not None
        sys.modules[NAME] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{NAME}.{module}")


if __name__ == "__main__":
    if sys.path and sys.path[0] == FOLDER:
        del sys.path[0]
    load(sys.argv.pop(1)).main()
