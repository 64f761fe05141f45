import threading

import pytest

import kernel_pool as kp
from endpoint import HANG, Endpoint, code
from kernel_pool_extensions import Ask
from support import PATIENCE, succeeds, wait_for

STATE = """
import os
people = [{"name": "Quentin", "age": 31}, {"name": "Ursula", "age": 45}]
ages = {"Quentin": 31}
stream = (n for n in range(9))
def following(): return next(stream)
open("kept.txt", "w").close()
outside = os.path.abspath("kept.txt")
"""


@pytest.fixture
def endpoint(monkeypatch):
    with Endpoint() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def live(pool):
    with pool.session() as session:
        succeeds(session, STATE)
        yield session


def test_without_a_model_it_says_so_in_a_line(live):
    result = live.run("%%ask\nanything")
    assert result.status == "rejected" and result.message.startswith("%%ask needs a model: set")


@pytest.mark.quick
def test_code_is_shown_and_waits_and_the_model_sees_no_data(python, endpoint):
    succeeds(python, STATE)
    endpoint.script += [code("int(people[0]['name'])"), code("oldest = people[-1]['age']; oldest")]
    said = succeeds(python, "%%ask\nthe oldest age").stdout
    assert "On the fork it gave:\n45" in said and "changes no existing" in said
    assert "people: list of 2 dict: 'name' str, 'age' int" in endpoint.requests[0].prompt
    assert "ValueError at line 1" in endpoint.requests[1].prompt
    assert "Quentin" not in endpoint.requests[1].text
    assert not python.run("oldest").ok
    assert succeeds(python, "%ask --yes").value == python.get("oldest") == 45
    assert "no code is waiting" in python.run("%ask --yes").message
    endpoint.script.append(code("len(people)"))
    assert succeeds(python, "%ask --values --auto count them").value == 2
    assert "Quentin" in endpoint.requests[2].prompt


@pytest.mark.parametrize(
    ("cell", "changed"),
    [
        ("people[0]['age'] += 1", "`people`"),
        ("del ages", "`ages`"),
        ("following()", "perhaps `stream`"),
        ("open('kept.txt', 'a').write('!')", "the file kept.txt"),
        (
            "import contextlib\nwith contextlib.suppress(OSError): os.remove(outside)",
            "the file kept.txt",
        ),
    ],
)
def test_what_changes_something_never_runs_by_itself(live, endpoint, cell, changed):
    endpoint.script.append(code(cell))
    assert (
        f"It changes {changed}.\nNothing has run." in succeeds(live, "%%ask --auto\ndo it").stdout
    )
    assert live.run("[people[0]['age'], len(ages), open(outside).read()]").value == [31, 1, ""]


@pytest.mark.parametrize(
    ("language", "setup", "outline", "harmless", "harmful"),
    [
        (
            "sql",
            "CREATE TABLE t AS SELECT 77 AS n",
            "t: table (n INTEGER)",
            "FROM t",
            "UPDATE t SET n = 1",
        ),
        ("bash", "t=(77)", "t: array", 'u=1; echo "${t[0]}"', "t+=(1)"),
        ("deno", "const t = [77]", "t: Array of 1 number", "console.log(t)", "t.push(1)"),
    ],
)
def test_in_the_other_languages(pool, endpoint, language, setup, outline, harmless, harmful):
    endpoint.script += [code(harmful, language), code(harmless, language)]
    with pool.session(language) as session:
        succeeds(session, setup)
        assert "It changes `t`." in succeeds(session, "%%ask --auto\nchange it").stdout
        result = succeeds(session, "%%ask --auto\nshow it")
    assert "77" in result.stdout + (result.text or "") and "Nothing has run" not in result.stdout
    assert outline in endpoint.requests[0].prompt and "77" not in endpoint.requests[0].text


def test_approval_guards_and_interrupts(endpoint):
    asked = []

    async def second(text):
        asked.append(text)
        return len(asked) > 1

    hook = Ask(endpoint.model(), approve=lambda text: second(text))  # async, and does not look it
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE)
    from kernel_pool_analysis import Guard

    hooks = [Guard(blocked=["socket"]), hook]
    with kp.Pool(policy, warm=0, hooks=hooks) as pool, pool.session() as session:
        endpoint.script += [code("x = 1"), code("x = 2"), *[code("import socket")] * 3, HANG]
        assert "Nothing has run" in succeeds(session, "%%ask\nit's x").stdout
        succeeds(session, "%%ask\nset x")
        assert session.get("x") == 2 and asked[1].startswith("x = 2")
        refused = session.run("%%ask --yes\nconnect")
        assert refused.status == "rejected" and "the hook 'guard' refused it" in refused.message
        waiting = threading.Thread(target=lambda: asked.append(session.run("%%ask\nwait")))
        waiting.start()
        wait_for(lambda: len(endpoint.requests) == 6)
        session.interrupt()
        waiting.join()
        assert asked[-1].message == "%%ask was interrupted"
