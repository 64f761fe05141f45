"""Guarantee 8: a cell's text stays text, wherever it is printed or reported."""

import json
import re

from support import kpool, notebook, succeeds

# Set the title, write the clipboard, clear the screen, and the last again in its 8-bit form.
ESCAPES = "\x1b]0;title\x07\x1b]52;c;eA==\x07\x1b[2J\x9b2J"
CELL = (
    f"print({ESCAPES!a} + '\\x1b[31mred')\nraise type({ESCAPES!a}, (OSError,), {{}})({ESCAPES!a})"
)


def controls(text):
    return set(re.findall(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[0-9;]*m", "", text)))


def test_only_colour_reaches_the_terminal(sandbox, tmp_path):
    options = ["--sandbox", sandbox, "-vv", "--audit", tmp_path / "audit"]
    path = notebook(tmp_path / "project" / "\x1b[2J.ipynb", f"# {ESCAPES}\n{CELL} # {ESCAPES}")
    outputs = [kpool("exec", CELL, *options), kpool("run", path, *options)]
    outputs += [kpool("stats", tmp_path / "audit")]
    for done in outputs:
        assert "\\x1b]52" in done.stdout and controls(done.stdout + done.stderr) == set()
    assert "\x1b[31mred" in outputs[0].stdout
    audit = (tmp_path / "audit").read_text()
    assert controls(audit) == set() and controls(json.loads(audit.split("\n")[0])["message"])


def test_json_keeps_the_text_and_hides_it_from_terminals_and_ci_runners():
    commands = "##[error] ###vso[task.complete]"
    done = kpool("exec", f"print({commands!r})\n{CELL}", "--json")
    assert json.loads(done.stdout)["stdout"].startswith(f"{commands}\n{ESCAPES}")
    assert controls(done.stdout) == set() and not re.search(r"##(vso)?\[", done.stdout)


def test_html_that_we_make_escapes_the_data_in_it(open_session):
    result = succeeds(open_session("sql"), """SELECT '<script>x</script>' AS "<img src=x>" """)
    data = result.outputs[0]["data"]
    assert "<script>" in data["text/plain"] and "&lt;script&gt;" in data["text/html"]
    assert "<script" not in data["text/html"] and "<img" not in data["text/html"]
