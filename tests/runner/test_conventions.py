"""What other tools' tags, comments and metadata mean, checked against those tools."""

import re

import pytest
from nbformat.v4 import new_output

from kernel_pool.errors import InvalidRequest
from kernel_pool.runner import comparison
from support import by_a_peer, cell, kpool, notebook, printed, run_json, saved, statuses

RAISED = [new_output("error", ename="ZeroDivisionError", evalue="division by zero", traceback=[])]


def failed_under_pytest(folder, *flags):
    done = by_a_peer("pytest", "-q", "-rf", "-p", "no:cacheprovider", *flags, ".", cwd=folder)
    assert done.returncode == 1, done.stdout
    return set(re.findall(r"^FAILED (\w+)\.ipynb", done.stdout, re.MULTILINE))


def failed(reports):
    return {name for name, status in statuses(reports).items() if status != "passed"}


def test_it_agrees_with_nbmake(tmp_path):
    notebook(
        tmp_path / "tags.ipynb",
        cell("1 / 0", "skip-execution"),
        cell("1 / 0", "raises-exception"),
        cell("1", "raises-exception"),
        cell("n, word = 1, ''", nbmake={"mock": {"n": [2], "word": "b"}}),
        cell("assert (n, word) == ([2], 'b')", nbmake={"post_cell_execute": ["m = 1", "m += 1"]}),
        "assert m == 2",
        execution={"timeout": 60},
    )
    notebook(
        tmp_path / "allowed.ipynb",
        "1 / 0",
        "import time; time.sleep(0.2)",
        execution={"allow_errors": True, "timeout": 60},
    )
    after = cell("1", nbmake={"post_cell_execute": ["assert False"]})
    notebook(tmp_path / "after.ipynb", after, execution={"timeout": 60})
    theirs = failed_under_pytest(tmp_path, "--nbmake")
    _, reports = run_json(".", "--timeout", "0.1", cwd=tmp_path)
    assert failed(reports) == theirs == {"after"}


def test_it_agrees_with_nbval(tmp_path):
    (tmp_path / "rules.cfg").write_text("[dates]\nregex: \\d{4}-\\d\\d\nreplace: DATE\n")
    notebook(
        tmp_path / "marked.ipynb",
        cell("# NBVAL_SKIP\n1 / 0", outputs=[]),
        cell("1 / 0", "nbval-skip", outputs=[]),
        cell("# NBVAL_IGNORE_OUTPUT\nprint(1)", outputs="2\n"),
        cell("print(1)", "nbval-ignore-output", outputs="2\n"),
        cell("#NBVAL_RAISES_EXCEPTION\n1 / 0", outputs=RAISED),
        cell("1 / 0", "nbval-raises-exception", outputs=RAISED),
        cell("print('on 2026-12')", outputs="on 1999-01\n"),
        cell("print('10%\\r100%')", outputs="100%\n"),
        cell("print('never run before')"),
    )
    notebook(
        tmp_path / "checked.ipynb",
        cell("# NBVAL_CHECK_OUTPUT\nprint(1)", "nbval-ignore-output", outputs="2\n"),
    )
    notebook(
        tmp_path / "differs.ipynb", cell("print('a\\nb')", outputs="a\nc\n"), cell("1", outputs=[])
    )
    theirs = failed_under_pytest(tmp_path, "--nbval", "--nbval-sanitize-with", "rules.cfg")
    done = kpool("run", ".", "--check-outputs", "--sanitize-with", "rules.cfg", cwd=tmp_path)
    assert set(re.findall(r"FAILED +(\w+)", done.stdout)) == theirs == {"checked", "differs"}
    assert "      a\n    - c\n    + b\n    cell 2: 1\n" in done.stdout
    assert failed(run_json(".", cwd=tmp_path)[1]) == {"checked"}  # as under --nbval-lax


def test_errors_can_be_allowed_or_expected(tmp_path):
    notebook(tmp_path / "same.ipynb", cell("1 / 0", outputs=RAISED), "print('on')")
    notebook(tmp_path / "other.ipynb", cell("nothing", outputs=RAISED), "print('on')")
    notebook(tmp_path / "crash.ipynb", cell("import os; os._exit(1)", "raises-exception"))
    assert failed(run_json(".", "--expect-saved-errors", cwd=tmp_path)[1]) == {"other", "crash"}
    assert failed(run_json(".", "--allow-errors", "--inplace", cwd=tmp_path)[1]) == {"crash"}
    assert printed(tmp_path / "other.ipynb") == "on\n"


def test_a_notebook_has_a_limit_for_all_its_cells(tmp_path):
    cells = ["import time; time.sleep(0.4)"] * 200
    notebook(tmp_path / "a.ipynb", *cells, execution={"timeout": -1})
    _, reports = run_json(".", "--notebook-timeout", "1", cwd=tmp_path)
    assert "raise --notebook-timeout" in reports["a"]["failures"][0]["message"]


def test_text_notebooks_run_when_named(tmp_path):
    texts = {
        "percent.py": '# %% tags=["parameters"]\nn = 1\n# %%\n# !echo {n}\n',
        "page.md": "# Title\n\n```python tags=[\"parameters\"]\nn = 1\n```\n\n```python\n!echo {n}\n```\n",
        "myst.md": "---\nkernelspec: {name: bash, display_name: Bash, language: bash}\njupytext: {text_representation: {format_name: myst}}\n---\n```{code-cell}\n:tags: [parameters]\nn=1\n```\n```{code-cell}\necho $n\n```\n",
    }  # fmt: skip
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "merged.py").write_text("# %%\n<<<<<<< HEAD\nx = 1\n")
    assert kpool("run", ".", cwd=tmp_path).returncode == 2
    assert "cannot hold outputs" in kpool("run", "page.md", "--inplace", cwd=tmp_path).stderr
    done = kpool("run", *texts, "merged.py", "-p", "n", "2", "-o", "out", cwd=tmp_path)
    assert "3 passed" in done.stdout and "merged.py: it has merge conflict" in done.stdout
    assert {printed(path).strip() for path in (tmp_path / "out").iterdir()} == {"2"}
    assert saved(tmp_path / "out/page.ipynb").cells[0].source == "# Title"


def stream(text):
    return [{"output_type": "stream", "name": "stdout", "text": text}]


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        ("<A at 0x7f1234567890>", "<A at 0x10a2b3>", True),
        ("CPU times: user 1 ms, total: 1 ms\nWall time: 2 ms", "CPU times: user 3 μs\nWall time: 1min 2s", True),
        ("1 ns ± 2 ns per loop (mean ± std. dev. of 7 runs, 10 loops each)", "5 s ± 0 ns per loop (mean ± std. dev. of 7 runs, 1 loop each)", True),
        ("done in 0.52 s; took 3 seconds", "done in 12.1 s; took 4 seconds", True),
        ("9/9 [00:01<00:00, 8.1it/s]", "9/9 [00:03<00:00,  2.11s/it]", True),
        ("/tmp/ipykernel_1/22.py:1: Warning", "/run/kpool/tmp/ipykernel_2/33.py:1: Warning", True),
        ("\x1b[31mred\x1b[0m\r\n", "red\n", True),
        ("0xdeadbeef", "0xdeadbeee", False),
        ("it falls for 4.5 s", "it falls for 4.6 s", False),
        ("mean reaction time 250 ms", "mean reaction time 900 ms", False),
        ("trip duration: 12 minutes, converges in 5 s", "trip duration: 12 minutes, converges in 9 s", False),
        ("1.50", "1.5", False),
        ("a", "a ", False),
        ("a\n\n", "a\n", False),
    ],
)  # fmt: skip
def test_only_addresses_and_timings_are_ignored(before, after, same):
    assert (comparison.difference(stream(before), stream(after), []) == []) == same


def test_a_diff_is_short_and_shows_where_a_long_line_differs():
    lines = comparison.difference(
        stream("x" * 5000 + "a\n"), stream("x" * 5000 + "b\n" * 100_000), []
    )
    assert len(lines) < 30 and any(line.endswith("xa") for line in lines)
    shown = [[{"data": {"text/plain": "t", "text/html": text, "image/png": text}}] for text in "ab"]
    assert comparison.difference(*shown, [])[-2:] == ["  [output]", "  t"]


@pytest.mark.parametrize(
    "text", ["regex: (\nreplace: x", "regex: a\n\nreplace: x", "regex: a\nreplace: \\9", "a"]
)
def test_a_bad_sanitise_file_is_refused(tmp_path, text):
    (tmp_path / "rules").write_text(text)
    with pytest.raises(InvalidRequest, match=r"line 1|no rule"):
        comparison.read_sanitizers(str(tmp_path / "rules"))
