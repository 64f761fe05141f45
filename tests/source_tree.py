"""The product's source files, for the tests that read code without running it."""

import ast
import functools
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each package may import those above it in this table.
PACKAGES = {
    "kernel_pool": ROOT / "kernel_pool",
    "kernel_pool_analysis": ROOT / "analysis" / "kernel_pool_analysis",
    "kernel_pool_extensions": ROOT / "extensions" / "kernel_pool_extensions",
}


@functools.cache
def trees(package):
    """The syntax tree of each of a package's files, by path."""
    return {path: ast.parse(path.read_text()) for path in sorted(PACKAGES[package].rglob("*.py"))}


@functools.cache
def public_modules():
    """The names in each `__all__`, by module. A module without an `__all__` is not public."""
    found = {}
    for package, folder in PACKAGES.items():
        for path, tree in trees(package).items():
            module = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
            for node in tree.body:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                    found[module.removesuffix(".__init__")] = ast.literal_eval(node.value)
    return found
