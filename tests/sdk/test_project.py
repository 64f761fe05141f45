"""The SDK's names for a project's files, its notebooks and its secrets."""

import argparse

import pytest

import kernel_pool as kp
from kernel_pool import sdk
from kernel_pool.sdk import cli, project
from support import cell, notebook

TOKEN = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"


def test_both_walks_leave_out_environments_and_what_git_ignores(tmp_path):
    names = ".git/config .env a.py b.log c.lock d.txt out/e.py venv/pyvenv.cfg venv/f.py src/g.PY"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_text("*.log\n*.lock\nout/\n")

    def relative(paths):
        return " ".join(path.relative_to(tmp_path).as_posix() for path in paths)

    assert relative(project.find_files(tmp_path, (".py",))) == "a.py src/g.PY"
    whole = project.project_files(tmp_path, keep=(".lock",))
    assert relative(whole) == ".env .gitignore a.py c.lock d.txt src/g.PY"


def test_a_notebook_that_allows_errors_lets_each_step_raise(tmp_path):
    notebook(tmp_path / "a.ipynb", "1", cell("2", "raises-exception"), cell("3", "skip-execution"))
    read = project.read_notebook(tmp_path / "a.ipynb")
    steps = project.Program(read, kp.Policy()).steps
    assert [(step.number, step.may_raise) for step in steps] == [(1, False), (2, True)]
    read["metadata"]["execution"] = {"allow_errors": True}
    assert [step.may_raise for step in project.Program(read, kp.Policy()).steps] == [True, True]


def test_a_program_has_its_language_and_the_packages_that_it_declares():
    block = '# /// script\n# dependencies = ["rich"]\n# requires-python = ">=3.12"\n# ///\n'
    program = project.Program(["1", block], kp.Policy(packages="six"))
    assert (program.language, program.policy.packages) == ("python", ("six", "rich"))
    with pytest.raises(kp.InvalidRequest, match=r"needs Python >=3\.12"):
        program.check_python("3.9.1")
    assert project.Program([block], kp.Policy(), "ts").dialect == "deno"
    assert project.language_named("ts") == "deno" and project.language_named("rust") is None


def test_only_a_command_with_the_read_only_flag_is_granted_its_project(tmp_path):
    def policy(*words, **flags):
        cli.add_pool_flags(parser := argparse.ArgumentParser(), **flags)
        place = project.Place(tmp_path, tmp_path)
        return cli.pool_options(parser.parse_args(words), place, timeout=7, disk_mb=99)["policy"]

    (tmp_path / "pyproject.toml").write_text("[tool.kpool]\ntimeout = 5")
    plain = policy("--cpus", "1")
    assert (plain.timeout, plain.disk_mb, plain.read, plain.write) == (5, 99, (), ())
    assert policy("--cpus", "1", project=True).write == (tmp_path,)
    assert policy("--read-only", project=True).read == (tmp_path,)


def test_secrets_are_found_by_shape_and_by_value():
    text = f"a {TOKEN} b open-sesame c"
    found = sdk.find_secrets(text, ["open-sesame"])
    assert [text[each.start : each.end] for each in found] == [TOKEN, "open-sesame"]
    assert sdk.mask(text, found=found, by_shape=False) == "a *** b *** c"
    assert sdk.mask(text, ["open-sesame"], by_shape=False, replace=str.upper) == text.replace(
        "open-sesame", "OPEN-SESAME"
    )
    policy = kp.Policy(env={"API_KEY": "open-sesame", "MODE": "ordinary"})
    assert sdk.secrets_of(policy) == ("open-sesame",)


def test_async_work_runs_on_a_blocking_pool_and_passes_items_back():
    async def work(pool, put):
        put(type(pool))
        return pool.max_sessions

    items = []
    with kp.Pool(warm=0, max_sessions=3) as pool:
        assert sdk.run_async(pool, work, items.append) == 3 and items == [kp.AsyncPool]
    with pytest.raises(kp.Closed):
        sdk.run_async(pool, work)
