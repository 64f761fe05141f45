"""`kpool languages`."""

import argparse
import json

from ..formats.terminal import one_line
from ..kernels import languages
from .main import OK


def main(arguments: argparse.Namespace) -> int:
    rows = [(each.name, list(each.aliases), each.description) for each in languages.BUILT_IN]
    for name, found in sorted(languages.kernelspecs().items()):
        rows.append((name, [], f"{found['spec']['display_name']} (kernelspec)"))
    if arguments.json:
        keys = ("name", "aliases", "description")
        print(json.dumps([dict(zip(keys, row, strict=True)) for row in rows], indent=2))
        return OK
    width = max(len(name) for name, _, _ in rows)
    for name, aliases, description in rows:
        also = f" (also {', '.join(aliases)})" if aliases else ""
        print(one_line(f"{name:{width}}  {description}{also}"))
    return OK
