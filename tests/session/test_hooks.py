import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

import kernel_pool as kp
from kernel_pool.hooks import Answer, Finding, Reject, Rewrite
from support import PATIENCE, kpool, notebook, printed, succeeds


@pytest.fixture(scope="module")
def hookable():
    with kp.Pool(warm=0) as pool:
        yield pool


@pytest.fixture
def with_hooks(hookable):
    """A session with these hooks, without the cost of a pool for each test."""
    opened = []

    def open_one(*hooks):
        hookable._pool._registry.hooks = hooks
        opened.append(hookable.session())
        return opened[-1]

    yield open_one
    for session in opened:
        session.close()


def hook(**members):
    return SimpleNamespace(**members)


def mask(cell, output):
    return json.loads(json.dumps(output).replace("hunter2", "***"))


@pytest.mark.quick
def test_hooks_run_in_order_and_see_each_rewrite(with_hooks):
    async def second(cell):
        return [Finding(rule="saw", message=cell.code), Rewrite(f"{cell.code} * 10")]

    session = with_hooks(
        hook(before_cell=lambda cell: Rewrite(f"({cell.code} + 1)")), hook(before_cell=second)
    )
    result = succeeds(session, "1")
    assert (result.value, result.findings[0].message) == (20, "(1 + 1)")
    assert session.to_notebook().cells[0].source == "1"


@pytest.mark.quick
def test_a_hook_can_answer_or_reject_and_then_nothing_runs(with_hooks):
    note = {"output_type": "stream", "name": "stdout", "text": "note\n"}
    verdicts = {"a = 1": Answer("answered", [note]), "b = 1": Reject("not allowed")}
    session = with_hooks(hook(before_cell=lambda cell: verdicts.get(cell.code)))
    answered, rejected = session.run("a = 1"), session.run("b = 1")
    assert (answered.ok, answered.text, answered.stdout) == (True, "answered", "note\n")
    assert (rejected.status, rejected.message, rejected.exit_code) == ("rejected", "not allowed", 1)
    assert succeeds(session, "'a' in globals() or 'b' in globals()").value is False


def test_on_output_acts_before_anything_else_sees_the_output(with_hooks):
    session = with_hooks(hook(on_output=mask))
    seen = []
    cells = [
        "s = 'hunter' + '2'; print(s); h = display(s, display_id=True); h.update([s]); {'k': s}",
        "raise ValueError(s)",
        "from IPython.core.error import UsageError; raise UsageError(s)",
        "import ipywidgets\nwith ipywidgets.Output(): print(s)",
    ]
    results = [session.run(cell, on_output=seen.append) for cell in cells]
    everything = repr([results, seen, session.to_notebook()])
    assert "hunter2" not in everything and results[0].stdout == "***\n"
    assert results[1].message == "ValueError: ***"
    assert succeeds(session, "[1]").value == [1]


@pytest.mark.parametrize("blocking", [True, False])
def test_after_cell_can_use_the_session_and_add_to_the_result(with_hooks, blocking):
    lent = []

    def report(cell, result, inner):
        lent.append(cell.session)
        text = f"cell {cell.number} gave {result.value}, x is {inner.value}\n"
        return [
            Finding(rule="r", message="m"),
            {"output_type": "stream", "name": "stderr", "text": text},
        ]

    async def awaiting(cell, result):
        return report(cell, result, await cell.session.run("x"))

    def waiting(cell, result):
        return report(cell, result, cell.session.run("x"))

    session = with_hooks(hook(after_cell=waiting if blocking else awaiting))
    result = succeeds(session, "x = 5; 7")
    assert (result.value, result.stderr) == (7, "cell 1 gave 7, x is 5\n")
    assert [finding.rule for finding in result.findings] == ["r"]
    assert len(session.to_notebook().cells) == 1 and lent[0].closed and not session.closed


async def never_returns(*_):
    await asyncio.sleep(PATIENCE)


BREAKAGES = {
    "raised ZeroDivisionError": lambda *_: 1 / 0,
    "raised TypeError": lambda *_: 42,
    "raised RuntimeError": lambda *_: exit(1),
    "took over 0.2 s": never_returns,
    "took over 0.2 s in": lambda *_: threading.Event().wait(0.5) and None,
}


@pytest.mark.parametrize("phase", ["before_cell", "on_output", "after_cell"])
@pytest.mark.parametrize("words", BREAKAGES)
def test_a_broken_hook_warns_and_a_required_one_rejects(with_hooks, phase, words):
    timeout = 0.2 if "took" in words else PATIENCE
    members = {phase: BREAKAGES[words], "name": "mine", "timeout": timeout}
    result = succeeds(with_hooks(hook(**members)), "print('ran')")
    (finding,) = result.findings
    assert result.stdout == "ran\n" and finding.severity == "warning" and words in finding.message
    result = with_hooks(hook(**members, required=True)).run("print('ran')")
    assert result.status == "rejected" and f"'mine' {words}" in result.message
    assert result.stdout == ("ran\n" if phase == "after_cell" else "")


def test_a_hook_that_runs_out_of_time_in_a_cell_leaves_the_session_usable(with_hooks):
    def stall(cell, result):
        if cell.number == 1:
            cell.session.run("import time; time.sleep(600)")

    session = with_hooks(hook(after_cell=stall, timeout=1))
    assert succeeds(session, "x = 1").findings
    assert succeeds(session, "x").value == 1


@pytest.fixture
def plugin(tmp_path):
    """An installed package, as importlib.metadata finds one."""
    info = tmp_path / "site" / "shouter-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shouter\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kernel_pool.hooks]\nshout = shouter:Shout\nfancy = not_installed:Hook [fancy]\n"
    )
    (info.parent / "shouter.py").write_text(
        "from kernel_pool.hooks import Finding\n"
        "class Shout:\n"
        "    def before_cell(self, cell): return Finding(rule='loud', message='ears', line=1)\n"
        "    def on_output(self, cell, output): return {**output, 'text': output['text'].upper()}\n"
    )
    return info.parent


def test_a_hook_is_found_by_its_entry_point(plugin, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(plugin)
    assert kp.execute("print('a')", hooks=["shout"]).stdout == "A\n"
    env = {"PYTHONPATH": str(plugin)}
    done = kpool("exec", "print('a')", "--hook", "shout", env=env)
    assert (done.stdout, done.stderr) == ("A\n", "kpool: warning: line 1: ears [loud]\n")
    path = notebook(tmp_path / "a.ipynb", "print('b')")
    assert "cell 1, line 1: ears" in kpool("run", path, "--inplace", "--hook=shout", env=env).stdout
    assert printed(path) == "B\n"


def test_a_missing_hook_or_extra_is_one_line(plugin):
    env = {"PYTHONPATH": str(plugin)}
    unknown, fancy = (kpool("exec", "1", "--hook", name, env=env) for name in ("shot", "fancy"))
    assert "did you mean 'shout'" in unknown.stderr
    assert fancy.stderr.endswith("needs not_installed; install it: pip install 'shouter[fancy]'\n")
    assert [(done.returncode, done.stderr.count("\n")) for done in (unknown, fancy)] == [(2, 1)] * 2
    with pytest.raises(kp.InvalidRequest, match="is not a hook"):
        kp.Pool(hooks=[print])


def test_a_missing_package_of_our_own_extra_names_the_extra():
    result = kp.execute("raise ModuleNotFoundError(\"No module named 'pandas'\")")
    assert "pip install 'kernel-pool[science] @ file://" in result.message


def test_an_interrupt_during_before_cell_keeps_the_cell_from_running(with_hooks):
    session = with_hooks(
        hook(before_cell=lambda cell: session.interrupt() if cell.number == 1 else None)
    )
    assert session.run("x = 1").status == "interrupted"
    assert succeeds(session, "'x' in globals()").value is False


def test_held_text_comes_out_in_order_and_passes_only_the_later_hooks(with_hooks):
    held, seen = [], []

    def hold(cell, output):
        if output["output_type"] == "stream":
            held.append(output)
            return {**output, "text": ""}
        return None

    def release(cell):
        outputs, held[:] = held[:], []
        return outputs

    first = hook(on_output=lambda cell, output: seen.append(output.get("text", "")))
    session = with_hooks(first, hook(on_output=hold, flush_output=release), hook(on_output=mask))
    result = succeeds(session, "print('hunter2'); display(1); print('end', end='')")
    assert [each.get("text") for each in result.outputs] == ["***\n", None, "end"]
    assert "".join(seen) == "hunter2\nend"


def test_what_hooks_remember_shares_the_fate_of_the_state(with_hooks):
    def count(cell):
        cell.memory["cells"] = cell.memory.get("cells", 0) + 1
        return Finding(rule="count", message=str(cell.memory["cells"]))

    def counted(session):
        return int(succeeds(session, "1").findings[0].message)

    session = with_hooks(hook(before_cell=count))
    assert counted(session) == 1
    checkpoint = session.checkpoint()
    with session.fork() as branch:
        assert [counted(branch), counted(branch), counted(session)] == [2, 3, 2]
    session.rollback(checkpoint)
    assert counted(session) == 2
    session.restart()
    assert counted(session) == 1


def test_a_pool_that_closes_tells_its_hooks():
    closed = []
    broken = hook(before_cell=print, on_close=lambda: 1 / 0)
    kp.Pool(
        warm=0, hooks=[broken, hook(before_cell=print, on_close=lambda: closed.append(1))]
    ).close()
    assert closed == [1]


def test_a_call_has_the_number_of_the_cell_before_it(with_hooks):
    numbers = []
    session = with_hooks(hook(before_cell=lambda cell: numbers.append(cell.number)))
    succeeds(session, "def f(): pass")
    session.call("f")
    succeeds(session, "pass")
    assert numbers == [1, 1, 2]


def test_a_race_that_a_hook_adopts_stays_out_of_the_notebook(with_hooks):
    async def before_cell(cell):
        await cell.session.race({"only": "x = 5"}, adopt=True)

    session = with_hooks(hook(before_cell=before_cell, timeout=PATIENCE))
    succeeds(session, "print(x)")
    [cell] = session.to_notebook().cells
    assert (cell.source, cell.outputs[0].text) == ("print(x)", "5\n")
