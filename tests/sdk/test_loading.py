"""`sdk.load`, what loaded code may import, and `sdk.run_tests`."""

import asyncio
import signal
import textwrap

import pytest
from pydantic import BaseModel

import kernel_pool as kp
from kernel_pool import sdk
from support import tool_python

TOOLS = """
import os, subprocess, time
from kernel_pool.sdk.inside import Fork, python_command
from .deep.state import kept

def keep(value):
    kept.append(value)
    return {"kept": kept}

def text(size):
    return "x" * size

def sleep():
    time.sleep(600)

def in_a_fork(kind):
    def work(fork):
        fork.send(fork.receive() + 1)
        if kind == "greedy":
            fork.limit_memory(50)
            bytearray(200 << 20)
        if kind == "orphan" and os.fork():
            os._exit(3)
        if kind in ("hang", "orphan"):
            time.sleep(600)

    fork, heard = Fork(work, detached=True), []
    fork.send(1)
    heard.append(fork.receive(60))
    try:
        heard.extend(fork.messages(0.1 if kind == "hang" else 60))
    except TimeoutError:
        heard.append("late")
    return [*heard, fork.end()]

def in_a_new_python(code):
    return subprocess.call(python_command(f"{__name__}.abs_of", code))

def abs_of(number):
    return abs(number) + len(kept)
"""


class Kept(BaseModel):
    kept: list[int]


@pytest.fixture
def package(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/__init__.py").write_text("")
    (tmp_path / "deep/state.py").write_text("kept = []")
    (tmp_path / "tools.py").write_text(TOOLS)
    return tmp_path


def in_a_session(test, language="python", **policy):
    async def run():
        async with kp.AsyncPool(kp.Policy(**policy)) as pool, pool.session(language) as session:
            await test(session)

    asyncio.run(run())


@pytest.mark.parametrize("language", ["python", "ipykernel"])
@pytest.mark.quick
def test_loaded_code_follows_forks_and_outlasts_a_restart(package, language):
    async def test(session):
        names = (await session.run("sorted(n for n in dir() if n[0] != '_')")).text
        code = await sdk.load(session, package)
        assert await code.call("tools.keep", 1) is None
        branch = await sdk.load(await session.fork(replay=True), package)
        assert await branch.call("tools.keep", 2, shape=Kept) == Kept(kept=[1, 2])
        assert (await session.run(code.expression("deep.state.kept"))).text == "[1]"
        assert (await session.run("sorted(n for n in dir() if n[0] != '_')")).text == names
        await session.restart()
        assert await code.call("tools.keep", 3, shape=Kept) == Kept(kept=[3])

    in_a_session(test, language)


def test_answers_are_checked_and_may_be_large(package):
    async def test(session):
        code = await sdk.load(session, package)
        assert len(await code.call("tools.text", 20 << 20, shape=str)) == 20 << 20
        with pytest.raises(sdk.NoAnswer, match="malformed"):
            await code.call("tools.keep", "one", shape=Kept)
        with pytest.raises(sdk.NoAnswer, match="AttributeError"):
            await code.call("tools.absent")
        with pytest.raises(sdk.NoAnswer, match=r"limit of 0\.1 s"):
            await code.call("tools.sleep", timeout=0.1)
        with pytest.raises(kp.InvalidRequest, match="must fit JSON"):
            await code.call("tools.keep", b"")
        for absent in ("no_such.module", package / "absent"):
            with pytest.raises(kp.InvalidRequest, match="give a"):
                await sdk.load(session, absent)
        module = await sdk.load(session, "colorsys")
        assert await module.call("rgb_to_hsv", 0, 0, 0, shape=list[float]) == [0, 0, 0]

    in_a_session(test)


def test_an_answer_passes_the_smallest_limit_on_output(package):
    async def test(session):
        code = await sdk.load(session, package)
        for size in (10, 15_000):
            assert await code.call("tools.text", size, shape=str) == "x" * size

    in_a_session(test, output_mb=0.01)


def test_only_python_takes_code(package):
    async def test(session):
        with pytest.raises(kp.InvalidRequest, match="not bash"):
            await sdk.load(session, package)

    in_a_session(test, "bash")


@pytest.mark.parametrize("python", ["ours", "3.9 without kpool"])
def test_workers_end_alone(package, python):
    async def test(session):
        code = await sdk.load(session, package)
        endings = {"fine": [0], "greedy": [1], "orphan": [3], "hang": ["late", -signal.SIGKILL]}
        for kind, ending in endings.items():
            assert await code.call("tools.in_a_fork", kind, shape=list) == [2, *ending]
        await code.call("tools.keep", 1)
        assert await code.call("tools.in_a_new_python", -7, shape=int) == 7

    in_a_session(test, python=None if python == "ours" else tool_python("conda"))


def test_pytest_reports_each_outcome():
    tests = """
        import os, pytest
        def test_passes(): assert os.environ["GIVEN"] == "1"
        def test_fails(): assert 1 == 2
        def test_skips(): pytest.skip()
        def test_lacks(fixture): pass
    """

    async def test(session):
        await session.upload(textwrap.dedent(tests).encode(), "p/test_a.py")
        await session.upload(b"import absent", "p/test_b.py")
        env = {"GIVEN": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        report = await sdk.run_tests(session, ["-q"], folder="p", env=env)
        found = {each.name.rpartition(":")[2]: each for each in report.tests}
        assert {name: each.status for name, each in found.items()} == {
            "test_b.py": "error",
            "test_passes": "passed",
            "test_fails": "failed",
            "test_skips": "skipped",
            "test_lacks": "error",
        }
        assert found["test_fails"].message == "assert 1 == 2"
        assert report.exit_code == 1 and "1 passed" in report.output
        refused = await sdk.run_tests(session, ["--no-such-flag"], env=env)
        assert (refused.exit_code, refused.tests) == (4, None)

    in_a_session(test)
