"""`pool.stats()`, the log, the audit file and `kpool stats`."""

import asyncio
import json
import logging

import pytest

import kernel_pool as kp
from kernel_pool.cli.main import main
from kernel_pool.hooks import Reject
from support import kpool, notebook, succeeds, wait_for


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_stats_count_and_time_what_happened(caplog):
    async def scenario():
        async with kp.AsyncPool(warm=1, max_sessions=1) as pool:
            await pool.wait_ready()
            first = await pool.session()
            queued = asyncio.create_task(pool.session("bash"))
            for code in ("import time; time.sleep(0.3)", "1 / 0", "1"):
                await first.run(code)
            await first.run("while True: pass", timeout=0.1)
            await first.close()
            await queued
            return pool.stats()

    with caplog.at_level(logging.INFO, "kernel_pool"):
        stats = asyncio.run(scenario())
    assert {status: n for status, n in stats.cells.items() if n} == {
        "ok": 2,
        "error": 1,
        "timeout": 1,
    }
    assert (stats.warm_hits, stats.cold_starts, stats.sessions) == (1, 1, 1)
    assert [each.count for each in (stats.queue_wait_ms, stats.start_ms, stats.run_ms)] == [2, 2, 4]
    assert stats.queue_wait_ms.max > 400 > stats.queue_wait_ms.p50 and stats.run_ms.max >= 300
    assert "python in bubblewrap, warm" in caplog.text and "cell 2: error" in caplog.text


def test_a_session_that_stirs_after_lying_still_is_measured_again(pool, open_session):
    later = "threading.Timer(2.5, lambda: kept.append(b'x' * 10**8)).start()"
    succeeds(open_session(), f"import threading; kept = []; {later}")
    wait_for(lambda: pool.stats().live[-1].memory_mb > 100)


def test_live_use_follows_a_running_cell(pool, open_session):
    session = open_session()

    def use():
        return pool.stats().live[-1]

    def watch(output):
        if output.get("text", "").startswith("1"):
            wait_for(lambda: use().busy and use().memory_mb > 100 and use().processes >= 2)
            session.interrupt()

    code = (
        "import subprocess, time; subprocess.Popen(['sleep', '60']); kept = b'x' * 10**8\n"
        "print(1, end='')\nwhile True: time.sleep(0.05)"
    )
    assert session.run(code, on_output=watch).status == "interrupted"
    succeeds(session, "del kept")
    assert (use().busy, use().cells, use().language) == (False, 2, "python")
    assert use().memory_mb < 100 and use().cpu_ms > 0


def test_every_cell_gets_a_line_however_it_ends(tmp_path):
    class Guard:
        def before_cell(self, cell):
            return Reject("no") if "forbidden" in cell.code else None

    path = tmp_path / "audit"
    with kp.Pool(hooks=[Guard()], audit=path, warm=0) as pool, pool.session(name="mine") as session:
        for code in ("'é'", "\n1 / 0", "forbidden", "import os; os._exit(1)"):
            session.run(code)
        with pytest.raises(ZeroDivisionError):
            session.run("print(1)\nwhile True: pass", on_output=lambda _: 1 / 0)
    found = records(path)
    assert [each["status"] for each in found] == [
        "ok",
        "error",
        "rejected",
        "crashed",
        "interrupted",
    ]
    assert [each["cell"] for each in found] == [1, 2, 3, 4, 5] and found[0]["code"] == "'é'"
    assert (found[1]["error"], found[1]["line"], found[1]["name"]) == (
        "ZeroDivisionError",
        2,
        "mine",
    )
    assert found[0]["peak_memory_mb"] > 0 and path.stat().st_mode & 0o777 == 0o600


def test_kpool_stats_groups_the_failures_of_a_run(tmp_path):
    for name, code in {"a": "{}['one']", "b": "{}['two']", "c": "1 / 0", "d": "1"}.items():
        notebook(tmp_path / f"{name}.ipynb", "", "0", code)
    (tmp_path / "audit").write_text('{"format": 1, "status": "cut of')
    done = kpool("run", ".", "-j1", "--audit", "audit", "-v", cwd=tmp_path)
    assert done.stderr.count(": cell ") == 8
    report = kpool("stats", "audit", cwd=tmp_path)
    lines = [line.strip() for line in report.stdout.splitlines()]
    assert lines[0] == "8 cells: 5 ok, 3 error" and "left out 1 line" in report.stderr
    assert lines[3:5] == ["2  error: KeyError: 'one'", "a.ipynb cell 3, b.ipynb cell 3"]


# As format 1 writes it. Every later version must read this.
FORMAT_1 = (
    '{"format": 1, "time": "2026-12-25T16:00:00.000+00:00", "session": "ab", "name": null, '
    '"language": "python", "notebook": "é.ipynb", "cell": 2, "sandbox": "bubblewrap", '
    '"unenforced": [], "status": "timeout", "error": null, "line": null, "message": "late", '
    '"wall_ms": 5.5, "cpu_ms": 2, "peak_memory_mb": 30.1, "code": "x", "code_sha256": "2d"}\n'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_is_read_in_any_spelling(tmp_path, capsys, encoding):
    (tmp_path / "audit").write_text(f"{FORMAT_1}\n{FORMAT_1.strip()}", encoding, newline="\r\n")
    assert main(["stats", str(tmp_path / "audit"), "--json"]) == 0
    failure = {"status": "timeout", "error": None, "message": "late", "count": 2}
    assert json.loads(capsys.readouterr().out) == {
        "cells": 2,
        "statuses": {"timeout": 2},
        "skipped_lines": 0,
        "wall_ms": 11,
        "cpu_ms": 4,
        "peak_memory_mb": 30.1,
        "failures": [{**failure, "where": ["é.ipynb cell 2"] * 2}],
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hello\n", "holds no records"),
        ('{"format": 2}', "newer kpool"),
        ("[" * (2 << 20), "over 1 MB"),
    ],
    ids=["text", "newer", "long"],
)
def test_a_file_that_is_not_an_audit_is_refused(tmp_path, capsys, text, words):
    (tmp_path / "audit").write_text(text)
    assert main(["stats", str(tmp_path / "audit")]) == 2 and words in capsys.readouterr().err
