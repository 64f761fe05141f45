"""`--until` and `--skip-tag`."""

import nbformat
import pytest

from kernel_pool.errors import InvalidRequest
from kernel_pool.runner import planning
from kernel_pool.runner.discovery import target_for
from kernel_pool.runner.options import Options
from kernel_pool.runner.parameters.values import Plain
from support import cell, kpool, notebook, printed, run_json, saved, statuses


def with_ids(cells, ids):
    for each, name in zip(cells, ids, strict=True):
        each["id"] = name
    return cells


@pytest.fixture
def path(tmp_path):
    cells = [
        cell("print('a')", outputs="stale\n"),
        cell("n = 1", "parameters"),
        nbformat.v4.new_markdown_cell("# Fit"),
        cell("print('b', n)", "slow", "fit", outputs="stale\n"),
        cell("print('c', n)", "plot", outputs="c 1\n"),
        cell("print('d')", "slow", outputs="stale\n"),
    ]
    ids = ["top", "defaults", "heading", "model", "12345678", "end"]
    return notebook(tmp_path / "a.ipynb", *with_ids(cells, ids))


def planned(path, **options):
    options = Options(**options)
    (job,) = planning.Planner(options, 1).jobs_for(target_for(path))
    return job, [step.number for step in planning.load(job, options).steps]


def ran(report):
    return [each["cell"] for each in report["cells"]]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"until": 4}, [1, 2, 4]),
        ({"until": "4"}, [1, 2, 4]),
        ({"until": "model"}, [1, 2, 4]),
        ({"until": "fit"}, [1, 2, 4]),
        ({"until": "heading"}, [1, 2]),
        ({"until": "12345678"}, [1, 2, 4, 5]),
        ({"skip_tags": ["slow", "plot"]}, [1, 2]),
        ({"until": "fit", "skip_tags": ["slow"]}, [1, 2]),
        ({"until": 4, "parameters": {"n": Plain("2")}}, [1, 2, 0, 4]),
        ({"until": "parameters", "parameters": {"n": Plain("2")}}, [1, 2, 0]),
        ({"until": 1, "parameters": {"n": Plain("2")}}, [1]),
        ({"skip_tags": ["parameters", "slow"], "parameters": {"n": Plain("2")}}, [1, 0, 5]),
    ],
)
def test_the_plan_has_only_the_steps_to_run(path, options, numbers):
    job, steps = planned(path, **options)
    assert steps == numbers and job.progress.total == len(numbers)
    assert job.left_out == tuple(n for n in (1, 2, 4, 5, 6) if n not in numbers)
    has_no_effect = "parameters" in options and 0 not in numbers
    assert any("have no effect" in notice for notice in job.notices) == has_no_effect


@pytest.mark.parametrize(
    ("until", "said"),
    [
        ("fitt", "(did you mean 'fit'?); give --until a number from 1 to 6 or a tag (parameters, "),
        (7, "it has no cell 7; "),
        ("0", "or an id (top, defaults, heading, model, 12345678, end)"),
        ("", "it has no cell ''"),
        ("slow", "'slow' names its cells 4, 6; give --until one of those numbers"),
    ],
)
def test_an_unknown_or_ambiguous_cell_is_refused(path, until, said):
    with pytest.raises(InvalidRequest) as raised:
        planned(path, until=until)
    assert said in str(raised.value)


def test_the_list_of_real_cells_is_bounded(tmp_path):
    notebook(tmp_path / "a.ipynb", *(cell("1", f"{n}-" + "t" * 500) for n in range(500)))
    for flag in ("--until", "--skip-tag"):
        done = kpool("run", ".", flag, "nowhere", cwd=tmp_path)
        said = done.stdout + done.stderr
        assert done.returncode == 2 and "and 488 more" in said and len(said) < 1500


def test_a_number_wins_over_an_id_that_looks_like_one(tmp_path):
    path = notebook(tmp_path / "a.ipynb", *with_ids([cell("1"), cell("2"), cell("3")], "012"))
    job, steps = planned(path, until="2")
    assert steps == [1, 2]
    assert job.notices[0] == "stops at cell number 2, not at cell 3 with the id or tag '2'"


@pytest.mark.parametrize("how", [["-o", "out"], ["--inplace"]])
def test_cells_that_did_not_run_are_cleared_and_marked(path, how):
    done = kpool("run", "a.ipynb", "--until", "plot", "--skip-tag", "fit", *how, cwd=path.parent)
    assert done.returncode == 0
    assert "note: it leaves out cells 4, 6" in done.stdout and "1 run in part" in done.stdout
    result = path.parent / "out/a.ipynb" if "-o" in how else path
    assert printed(result) == "a\nc 1\n"
    marked = [n for n, each in enumerate(saved(result).cells, 1) if "kpool" in each.metadata]
    assert marked == [4, 6] and saved(result).cells[3].metadata.kpool.status == "not_run"
    assert kpool("run", result, "--inplace").returncode == 0
    assert not any("kpool" in each.metadata for each in saved(result).cells)


def test_only_the_cells_that_ran_are_compared(tmp_path):
    notebook(tmp_path / "a.ipynb", cell("print(1)", outputs="1\n"), cell("2", "old", outputs="x"))
    assert run_json(".", "--check-outputs", cwd=tmp_path)[0] == 1
    assert run_json(".", "--check-outputs", "--skip-tag", "old", cwd=tmp_path)[0] == 0


def test_a_tag_to_skip_must_be_in_some_notebook_and_a_last_cell_in_each(path):
    folder = notebook(path.parent / "b.ipynb", "1", "2").parent
    code, reports = run_json(".", "--skip-tag", "slow", cwd=folder)
    assert code == 0 and (reports["a"]["left_out"], reports["b"]["left_out"]) == ([4, 6], [])
    for shard in ("1/2", "2/2"):
        assert kpool("run", ".", "--skip-tag", "slow", "--shard", shard, cwd=folder).returncode == 0
    done = kpool("run", ".", "--skip-tag", "slw", cwd=folder)
    assert done.returncode == 2
    assert "'slow'?); give --skip-tag one of fit, parameters, plot, slow" in done.stderr
    code, reports = run_json(".", "--until", "fit", cwd=folder)
    assert (code, statuses(reports)) == (2, {"a": "passed", "b": "error"})
    assert ran(reports["a"]) == [1, 2, 4] and not ran(reports["b"])


def test_a_part_and_the_whole_are_cached_apart(path, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def status(*flags):
        words = ["a.ipynb", "--cache-dir", cache, "-o", "out", *flags]
        return run_json(*words, cwd=path.parent)[1]["a"]["status"]

    assert [status("--until", 1), status(), status("--until", 2)] == ["passed"] * 3
    assert [status(), status("--until", 1)] == ["cached"] * 2
    assert printed(path.parent / "out/a.ipynb") == "a\n"
    notebook(path, "print('a')")
    assert status() == "passed"


@pytest.mark.parametrize(("until", "expected"), [(1, "a\n"), (2, "a\n"), (5, "a\nc 3\n")])
def test_a_shared_matrix_runs_in_part(path, until, expected):
    flags = ["--matrix", "n=2,3", "--share", "--until", until, "--skip-tag", "slow", "-o", "out"]
    code, reports = run_json("a.ipynb", *flags, cwd=path.parent)
    assert (code, len(reports)) == (0, 2)
    assert printed(path.parent / "out/a.n=3.ipynb") == expected
