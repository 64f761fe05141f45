"""The example notebooks run, and the Python ones give what nbclient gives."""

import json
import os
import re
import shutil
import sys

import pytest

from support import ROOT, SANDBOXES, by_nbclient, kpool, saved, with_streams_joined

EXAMPLES = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))


pytestmark = pytest.mark.xdist_group("examples")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    for sandbox in SANDBOXES:
        flags = ["--sandbox", sandbox, "--strict", *["--cache"] * (sandbox == "bubblewrap")]
        done = kpool("run", "notebooks/", "-o", sandbox, *flags, cwd=folder)
        assert done.returncode == 0 and f"{len(EXAMPLES)} passed" in done.stdout, done
    return folder


def comparable(notebook):
    """Outputs and widget state, less what differs from run to run."""
    code = (cell for cell in notebook.cells if cell.cell_type == "code")
    cells = [[cell.execution_count, with_streams_joined(cell.outputs)] for cell in code]
    saved_widgets = notebook.metadata.get("widgets", {}).values()
    widgets = [model for state in saved_widgets for model in state["state"].values()]

    def text(value):
        return re.sub(r"0x[0-9a-f]+|[0-9a-f]{32}", "ID", json.dumps(value, sort_keys=True))

    return [*map(text, cells), *sorted(map(text, widgets)), text(notebook.metadata.language_info)]


@pytest.mark.parametrize("sandbox", SANDBOXES)
def test_all_four_languages_are_shown_and_have_output(ran, sandbox):
    notebooks = [saved(ran / sandbox / "notebooks" / name) for name in EXAMPLES]
    languages = {notebook.metadata.language_info.name for notebook in notebooks}
    assert languages == {"python", "typescript", "bash", "sql"}
    assert all(any(cell.get("outputs") for cell in notebook.cells) for notebook in notebooks)


@pytest.mark.parametrize("sandbox", SANDBOXES)
def test_failing_cells_are_fixed(ran, sandbox):
    cells = saved(ran / sandbox / "notebooks" / "repairs.ipynb").cells
    said = "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", ()))
    assert '+cups = [int(row["cups"])' in said and "if after > before" in said


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.startswith("python")])
def test_outputs_equal_those_of_nbclient(ran, name):
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "HOME": str(ran)}
    wanted = comparable(by_nbclient(ran / "notebooks" / name, env=env))
    for sandbox in SANDBOXES:
        assert comparable(saved(ran / sandbox / "notebooks" / name)) == wanted
