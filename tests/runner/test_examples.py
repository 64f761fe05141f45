"""The example notebooks run, and the Python ones give what nbclient gives."""

import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT, kpool, saved

EXAMPLES = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module", params=["bubblewrap", "process"])
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "notebooks", folder / "notebooks")
    done = kpool("run", "notebooks/", "-o", "out", "--sandbox", request.param, cwd=folder)
    assert done.returncode == 0 and f"{len(EXAMPLES)} passed" in done.stdout, done
    return folder


def comparable(notebook):
    """Outputs and widget state, less what differs from run to run."""
    cells = []
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        outputs = []
        for output in cell.outputs:
            if outputs and "name" in output and outputs[-1].get("name") == output.name:
                outputs[-1]["text"] += output.text
            else:
                outputs.append(dict(output))
        cells.append([cell.execution_count, outputs])
    saved_widgets = notebook.metadata.get("widgets", {}).values()
    widgets = [model for state in saved_widgets for model in state["state"].values()]

    def text(value):
        return re.sub(r"0x[0-9a-f]+|[0-9a-f]{32}", "ID", json.dumps(value, sort_keys=True))

    return [*map(text, cells), *sorted(map(text, widgets)), text(notebook.metadata.language_info)]


def test_all_four_languages_are_shown_and_have_output(ran):
    notebooks = [saved(ran / "out" / "notebooks" / name) for name in EXAMPLES]
    languages = {notebook.metadata.language_info.name for notebook in notebooks}
    assert languages == {"python", "typescript", "bash", "sql"}
    assert all(any(cell.get("outputs") for cell in notebook.cells) for notebook in notebooks)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.startswith("python")])
def test_outputs_equal_those_of_nbclient(ran, name):
    expected = nbformat.read(ran / "notebooks" / name, 4)
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "HOME": str(ran)}
    NotebookClient(expected).execute(cwd=ran / "notebooks", env=env, stderr=subprocess.DEVNULL)
    found, wanted = comparable(saved(ran / "out" / "notebooks" / name)), comparable(expected)
    assert found == wanted
