"""What every kernel must do, in every sandbox."""

import asyncio
import itertools

import pytest

import kernel_pool as kp
from support import (
    ALL_SANDBOXES,
    LANGUAGES,
    available,
    container_of,
    descendants,
    kill,
    succeeds,
)

PYTHON = {
    "define": "x = 41",
    "use": "print(x + 1)",
    "streams": "import sys\nprint('out é')\nprint('err', file=sys.stderr)",
    "lines": "for n in range({count}): print(n, flush=True)",
    "descriptors": "import os\nos.write(1, b'one\\n'); os.write(2, b'two\\n'); os.system('echo kid');",
    "syntax error": "a = 1\n\nb = = 2\nc = 3",
    "error": "a = 1\n\nmissing_thing\nc = 3",
    "read": "import sys\nprint(input() + '|' + input())",
    "read to the end": "import sys\nprint(repr(sys.stdin.read()))",
    "spin": "print('started', flush=True)\nwhile True: pass",
    "doze": "import time; print('started', flush=True)\nwhile True: time.sleep(0.05)",
    "stubborn": "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    "print('started', flush=True)\ntime.sleep(600)",
    "exit": "import os\nos.write(1, b'last words\\n'); os._exit(3)",
    "signal": "import ctypes; ctypes.string_at(0)",
    "value": "{'a': [1, 2.5, None, 'x']}",
}
DENO = {
    "define": "const x: number = 41",
    "use": "console.log(x + 1)",
    "streams": "console.log('out é'); console.error('err')",
    "lines": "for (let n = 0; n < {count}; n++) console.log(n)",
    "descriptors": "process.stdout.write('one\\n');\n"
    "Deno.stderr.writeSync(new TextEncoder().encode('two\\n'));\n"
    "await new Deno.Command('echo', {args: ['kid']}).spawn().status; undefined",
    "syntax error": "let a = 1;\n\nlet b = = 2;\nlet c = 3;",
    "error": "interface A {}\n\nmissing_thing;\nlet c = 3;",
    "read": "console.log(prompt() + '|' + prompt())",
    "read to the end": "console.log(`'${await new Response(Deno.stdin.readable).text()}'`)",
    "spin": "console.log('started'); while (true) {}",
    "stubborn": "console.log('started'); await new Promise((done) => setTimeout(done, 600_000))",
    "exit": "console.log('last words'); Deno.exit(3)",
    "signal": "new Deno.UnsafePointerView(Deno.UnsafePointer.create(8n)).getUint8()",
    "value": "({a: [1, 2.5, null, 'x']})",
}
BASH = {
    "define": "x=41",
    "use": "echo $((${x:?} + 1))",
    "streams": "echo 'out é'; echo err >&2",
    "lines": "for ((n = 0; n < {count}; n++)); do echo $n; done",
    "descriptors": "echo one > /dev/stdout; echo two > /dev/stderr; /bin/echo kid",
    "syntax error": "a=1\n\nif then\nc=3",
    "error": "a=1\n\nmissing_thing",
    "read": 'read a; read b; echo "$a|$b"',
    "read to the end": "echo \"'$(cat)'\"",
    "spin": "echo started; while :; do :; done",
    "stubborn": "trap '' INT; echo started; sleep 600",
    "exit": "echo 'last words'; kill -KILL $$",
    "signal": "kill -SEGV $$",
}
SQL = {
    "define": "CREATE OR REPLACE TABLE t AS SELECT 41 AS x",
    "use": "COPY (SELECT x + 1 FROM t) TO '/dev/stdout' (HEADER false)",
    "streams": "COPY (SELECT 'out é') TO '/dev/stdout' (HEADER false);"
    "COPY (SELECT 'err') TO '/dev/stderr' (HEADER false)",
    "lines": "COPY (FROM range({count})) TO '/dev/stdout' (HEADER false)",
    "descriptors": "COPY (VALUES ('one'), ('kid')) TO '/dev/stdout' (HEADER false);"
    "COPY (SELECT 'two') TO '/dev/stderr' (HEADER false)",
    "syntax error": "SELECT 1;\n\nSELEC 2;\nSELECT 3",
    "error": "SET threads = 1;\nSELECT\n  missing_thing;\nSELECT 3",
    "read": "COPY (SELECT string_agg(a, '|') FROM read_csv('/dev/stdin', columns = {a: 'TEXT'},"
    " header = false)) TO '/dev/stdout' (HEADER false)",
    "read to the end": "COPY (SELECT '''' || content || '''' FROM read_text('/dev/stdin'))"
    " TO '/dev/stdout' (HEADER false)",
    "spin": "COPY (SELECT 'started') TO '/dev/stdout' (HEADER false);"
    "SELECT sum(hash(range)) FROM range(1_000_000_000_000)",
    "value": "SELECT [1, 2] AS a",
}
CELLS = {"python": PYTHON, "ipykernel": PYTHON, "deno": DENO, "bash": BASH, "sql": SQL}


def not_crossed(test):
    """For what the host or the supervisor does alike for every kernel: each language is tested in
    the first sandbox, and Python in each.
    """
    test.crossed = False
    return test


def pytest_generate_tests(metafunc):
    """The four languages in each sandbox. The unmodified ipykernel, which is slow, in the first."""
    pairs = [*itertools.product(ALL_SANDBOXES, LANGUAGES), ("bubblewrap", "ipykernel")]
    if not getattr(metafunc.function, "crossed", True):
        pairs = [pair for pair in pairs if pair[0] == "bubblewrap" or pair[1] == "python"]
    mark = metafunc.definition.get_closest_marker("without")
    wanted = [
        pytest.param(*pair, marks=pytest.mark.xdist_group("-".join(pair)))  # to share a session
        for pair in pairs
        if not mark or pair[1] not in mark.args
    ]
    metafunc.parametrize(("sandbox", "language"), wanted, indirect=["sandbox"])


@pytest.fixture
def sandbox(request):
    return available(request.param)


@pytest.fixture
def session(open_session, shared_session, sandbox, language):
    if sandbox != "docker":
        return open_session(language)
    # A container costs a second, so the tests share one, and each gets a new kernel in it.
    shared = shared_session(sandbox, language)
    shared.restart()
    return shared


@pytest.fixture
def used(shared_session, sandbox, language):
    """A kernel that may have run other tests' cells, for those that leave it as good as new."""
    return shared_session(sandbox, language)


@pytest.fixture
def cells(language):
    return CELLS[language]


def once_started(action):
    """An `on_output` that acts when the cell says that it is under way."""
    seen = []

    def on_output(output):
        if "started" in output.get("text", "") and not seen:
            seen.append(output)
            action()

    return on_output


@not_crossed
@pytest.mark.quick
def test_state_is_kept_between_cells_and_not_between_sessions(used, cells, open_session):
    succeeds(used, cells["define"])
    assert succeeds(used, cells["use"]).stdout == "42\n"
    assert open_session(used.language).run(cells["use"]).status == "error"


@pytest.mark.quick
def test_output_is_apart_whole_and_under_its_own_cell(used, cells):
    for _ in range(10):
        lines = succeeds(used, cells["lines"].replace("{count}", "100"))
        assert (lines.stdout, lines.stderr) == ("".join(f"{n}\n" for n in range(100)), "")
        both = succeeds(used, cells["streams"])
        assert (both.stdout, both.stderr) == ("out é\n", "err\n")
        raw = succeeds(used, cells["descriptors"])
        assert (raw.stdout, raw.stderr) == ("one\nkid\n", "two\n")


@pytest.mark.without("ipykernel")
def test_fifteen_thousand_flushed_prints_all_arrive(used, cells):
    result = succeeds(used, cells["lines"].replace("{count}", "15000"), timeout=150)
    assert result.stdout == "".join(f"{n}\n" for n in range(15000))
    assert not result.truncated


@not_crossed
def test_output_past_the_limit_keeps_its_head_and_tail(open_session, language, cells):
    session = open_session(language, output_mb=0.01)
    result = succeeds(session, cells["lines"].replace("{count}", "3000"))
    assert result.truncated
    assert result.stdout.startswith("0\n") and result.stdout.endswith("\n2999\n")
    assert "bytes of output cut here" in result.stdout and len(result.stdout) < 11_000
    assert not succeeds(session, cells["streams"]).truncated


def test_errors_give_their_line_and_keep_the_state(used, cells):
    succeeds(used, cells["define"])
    syntax = used.run(cells["syntax error"])
    assert (syntax.status, syntax.error.line) == ("error", 3)
    assert syntax.error.name in ("SyntaxError", "ParserException")
    failure = used.run(cells["error"])
    assert (failure.status, failure.error.line) == ("error", 3)
    assert "missing_thing" in failure.error.message + failure.stderr
    for result in (syntax, failure):
        assert result.exit_code != 0 and not result.state_lost
        assert result.outputs[-1]["output_type"] == "error"
    assert succeeds(used, cells["use"]).stdout == "42\n"


def test_stdin_feeds_one_cell_and_then_ends(session, cells):
    assert succeeds(session, cells["read"], stdin="a é\nb\n").stdout == "a é|b\n"
    assert succeeds(session, cells["read"], stdin="c\nd").stdout == "c|d\n"
    assert session.run(cells["read"]).status in ("ok", "error")  # and not "timeout"
    assert succeeds(session, cells["read to the end"], stdin="all").stdout == "'all'\n"


def test_interrupt_stops_the_cell_and_keeps_the_state(used, cells):
    succeeds(used, cells["define"])
    used.interrupt()  # while idle, it does nothing
    result = used.run(cells["spin"], on_output=once_started(used.interrupt))
    assert (result.status, result.stdout, result.state_lost) == ("interrupted", "started\n", False)
    assert succeeds(used, cells["use"]).stdout == "42\n"


@not_crossed
def test_timeout_keeps_the_output_and_the_state(used, cells):
    succeeds(used, cells["define"])
    result = used.run(cells.get("doze", cells["spin"]), timeout=2)
    assert (result.status, result.stdout, result.state_lost) == ("timeout", "started\n", False)
    assert "--timeout" in result.message
    assert succeeds(used, cells["use"]).stdout == "42\n"


@not_crossed
@pytest.mark.without("sql")
def test_a_cell_that_will_not_stop_costs_its_kernel(session, cells):
    succeeds(session, cells["define"])
    result = session.run(cells["stubborn"], timeout=2)
    assert (result.status, result.stdout, result.state_lost) == ("timeout", "started\n", True)
    assert session.run(cells["use"]).status == "error"
    assert succeeds(session, cells["streams"]).stdout == "out é\n"


@pytest.mark.without("sql")
def test_a_cell_that_ends_its_kernel_says_how(session, cells, language):
    result = session.run(cells["exit"])
    assert (result.status, result.stdout, result.state_lost) == ("crashed", "last words\n", True)
    how, code = ("SIGKILL", 137) if language == "bash" else ("code 3", 3)
    assert how in result.message and result.exit_code == code
    result = session.run(cells["signal"])
    assert result.status == "crashed" and "SIGSEGV" in result.message
    after = succeeds(session, cells["streams"])
    assert (after.stdout, after.state_lost) == ("out é\n", False)


@not_crossed
def test_a_kernel_killed_from_outside_mid_cell(used, open_session, sandbox, language, cells):
    if sandbox == "docker":
        session = used
        kernel = descendants(container_of(session)["State"]["Pid"])
    else:
        before = descendants()  # the template is among these
        session = open_session(language)
        added = descendants() - before
        kernel = [process for process in added if process.parent() in added]
    result = session.run(cells["spin"], on_output=once_started(lambda: kill(kernel)))
    assert (result.status, result.stdout) == ("crashed", "started\n")
    assert "SIGKILL" in result.message
    assert succeeds(session, cells["streams"]).stdout == "out é\n"


def test_restart_forgets_the_state_and_keeps_the_files(used, cells):
    used.upload(b"kept", "a.txt")
    succeeds(used, cells["define"])
    used.restart()
    assert used.run(cells["use"]).status == "error"
    assert used.download("a.txt") == b"kept"


@pytest.mark.without("bash")
def test_the_last_expression_comes_as_text_and_as_data(used, cells, language):
    result = succeeds(used, cells["value"])
    assert result.value == ([{"a": [1, 2]}] if language == "sql" else {"a": [1, 2.5, None, "x"]})
    assert "[" in result.text and result.outputs[-1]["output_type"] == "execute_result"
    assert succeeds(used, cells["define"]).value is None


@not_crossed
def test_closing_ends_a_running_cell(session, cells):
    with pytest.raises(kp.Closed):
        session.run(cells["spin"], on_output=once_started(session.close))


@not_crossed
@pytest.mark.without("ipykernel")
def test_an_interrupt_at_the_very_start_is_not_lost(session, cells):
    async def interrupt_after(delay):
        running = asyncio.create_task(session._session.run(cells["spin"]))
        await asyncio.sleep(delay)
        await session._session.interrupt()
        return await running

    for step in range(6):
        assert (
            session._portal.call(lambda _, s=step: interrupt_after(s / 1000)).status
            == "interrupted"
        )
