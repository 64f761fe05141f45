"""Run `main()` of one module of this package: `python boot.py MODULE [ARG...]`.

The package is loaded under a private name, so that a cell which imports `kernel_pool` gets the
copy in its own environment, or none.
"""

import importlib
import importlib.util
import os
import sys

NAME = "_kpool_inside"


def boot() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    if sys.path and sys.path[0] == folder:
        del sys.path[0]
    spec = importlib.util.spec_from_file_location(
        NAME, os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    assert spec is not None
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{NAME}.{sys.argv.pop(1)}").main()


if __name__ == "__main__":
    boot()
