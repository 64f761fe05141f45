"""`kpool mcp`, under the SDK's own client."""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import anyio.from_thread
import httpx2
import nbformat
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

import kernel_pool as kp
from front_ends import PLOT, TOKEN
from index import python_index, wheel
from kernel_pool.agents.toolbox import MAX_TEXT
from support import PATIENCE, descendants, running, wait_for

pytestmark = pytest.mark.xdist_group("gateway")

COMMAND = ["-P", "-m", "kernel_pool", "mcp"]


class Agent:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def __call__(self, tool, **arguments):
        return self.portal.call(self.client.call_tool, f"code_{tool}", arguments)

    def says(self, tool, failing=False, **arguments):
        result = self(tool, **arguments)
        assert result.is_error == failing, result
        return result.content[0].text

    def run(self, code, **arguments):
        return self.says("execute", code=code, **arguments)


@contextlib.contextmanager
def connected(transport, **options):
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(transport()) as streams,
        portal.wrap_async_context_manager(
            Client(contextlib.nullcontext(streams), **options)
        ) as client,
    ):
        yield Agent(portal, client)


def over_http(server, query="", **options):
    @contextlib.asynccontextmanager
    async def transport():
        headers = {"authorization": f"Bearer {TOKEN}"}
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=PATIENCE) as http,
            streamable_http_client(f"{server.url}/mcp{query}", http_client=http) as streams,
        ):
            yield streams

    return connected(transport, **options)


@pytest.fixture(scope="module")
def agent(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    wheels = [wheel(name, "1.0", {f"{name}.py": f"who = {name!r}"}) for name in ("early", "late")]
    with python_index(*wheels) as index, (folder / "log").open("w") as log:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("UV_", "PIP_"))
        }
        env |= {"PYTHONPATH": str(site), "UV_DEFAULT_INDEX": f"{index.url}/simple"}
        flags = ["--allow-packages", "--hook", "watchful", "--port", "0", "--read", "given"]
        (folder / "given").mkdir()
        parameters = StdioServerParameters(
            command=sys.executable, args=COMMAND + flags, env=env, cwd=folder
        )
        with connected(lambda: stdio_client(parameters, log)) as made:
            made.log = folder / "log"
            yield made
    assert "Traceback" not in made.log.read_text()


def handle_in(text):
    return re.search(r'handle="(\w+)"', text)[1]


@pytest.mark.quick
def test_the_tools_and_their_annotations(agent, server):
    def hints(of):
        return {tool.name: tool.annotations for tool in of.portal.call(of.client.list_tools).tools}

    found = hints(agent)
    looking = {"list_languages", "list_sessions", "read_output", "read_file", "peek"}
    looking |= {"list_files", "review_file", "review_project", "debug"}
    losing = {
        "checkpoint",
        "execute",
        "run_notebook",
        "stop",
        "rollback",
        "fork",
        "close",
        "write_file",
        "remove",
        "export_notebook",
    }
    assert {name[5:] for name in found} == looking | losing
    assert {name[5:] for name, each in found.items() if each.read_only_hint} == looking
    assert {name[5:] for name, each in found.items() if each.destructive_hint} == losing
    assert [name for name, each in found.items() if each.open_world_hint] == ["code_execute"]
    with over_http(server) as closed:  # it has no network and adds no packages
        assert not any(each.open_world_hint for each in hints(closed).values())
        assert "--allow-packages" in closed.run("1", packages=["early"], failing=True)
    assert "the MCP tools of 'broken' are left out" in agent.log.read_text()


def test_reviews_keep_to_the_folders_that_were_given(agent):
    folder = agent.log.parent
    (folder / "outside.py").write_text("KEY = 'tweet'")
    (folder / "given/link.py").symlink_to(folder / "outside.py")
    (folder / "given/radon.py").write_text("raise SystemExit('the project ran')")
    (folder / "given/wipe.sql").write_text("DROP TABLE t")
    (folder / "given/pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(folder)]}))
    (folder / "given/a.py").write_text("from outside import KEY\nKEY.nope")
    said = agent.says("review_project")
    assert "wipe.sql:1:1: error" in said and 'Import "outside" could not be resolved' in said
    assert "tweet" not in said and "3 files" in said
    assert "[destructive-sql]" in agent.says("review_file", path="wipe.sql")
    for path in ("../outside.py", "link.py", str(folder / "outside.py"), "/nowhere.py"):
        assert "is outside" in agent.says("review_file", failing=True, path=path)
    assert "code_review_project" in agent.says("review_file", failing=True, path=".")


def test_debug_mends_a_sessions_last_cell_and_leaves_the_session(agent):
    agent.run("prices = {'tea': 3}; runs = []", session="shop")
    agent.run("runs.append(1); prices['tae']", session="shop", failing=True)
    said = agent.says("debug", session="shop")
    assert "KeyError at line 1" in said and "+runs.append(1); prices['tea']" in said
    assert agent.run("runs", session="shop") == "[1]"
    agent.says("close", session="shop")
    assert "Likely cause" in agent.says("debug", traceback="ZeroDivisionError: division by zero")
    assert "give the code" in agent.says("debug", failing=True)


def test_each_language_runs_and_failures_are_explained(agent):
    about = json.loads(agent.says("list_languages"))
    cells = ["6 * 7", "6 * 7", "echo $((6 * 7))", "SELECT 6 * 7"]
    for language, code in zip(about["languages"], cells, strict=True):
        assert "42" in agent.run(code, language=language["name"])
    assert (about["timeout"], about["network"]) == (600, False)
    said = agent.run("smell = 1\nraise KeyError('hunter' + '2')", failing=True)
    assert said.endswith("[nose]]\n[error at line 2: KeyError: '*******']") and "\x1b" not in said
    assert "did you mean 'python'" in agent.run("1", language="pyton", failing=True)
    assert agent.run("input()", stdin='{"a": null}') == """'{"a": null}'"""
    assert "a; they are gone" in agent.run("open('a', 'w').close()")


def test_what_models_get_wrong_is_forgiven_or_named(agent):
    assert agent.run("1", session=None, language=None, wait=600) == "1"
    assert "no argument 'session_id'" in agent.run("1", session_id="s", failing=True)
    agent.run("x = 1\n%checkpoint", session="m")
    assert "the session 'm' is open with another" in agent.run(
        ":", session="m", language="sh", failing=True
    )
    assert agent.says("rollback", session="m") == "It is back at checkpoint 1."


def test_state_checkpoints_forks_and_export(agent):
    agent.run("x = 1", session="123")
    assert agent.says("checkpoint", session="123") == "Checkpoint 1 is saved."
    agent.run("x = 2", session="123")
    agent.says("fork", session="123", name="copy")
    assert "the kernel died" in agent.run("import os; os._exit(1)", session="123", failing=True)
    agent.says("rollback", session="123")
    assert [agent.says("peek", session=each, name="x") for each in ("123", "copy")] == ["1", "2"]
    assert "use one of 1" in agent.says("rollback", session="123", checkpoint=7, failing=True)
    exported = nbformat.reads(agent("export_notebook", session="copy").content[0].resource.text, 4)
    nbformat.validate(exported)
    assert [cell.source for cell in exported.cells] == ["x = 1", "x = 2"]
    agent.says("export_notebook", session="copy", path="n.ipynb")
    assert json.loads(agent.says("read_file", session="copy", path="n.ipynb"))["nbformat"] == 4
    agent.says("close", session="copy")
    assert "'copy' is not open" in agent.says("checkpoint", session="copy", failing=True)


def test_files_and_plots(agent):
    agent.says("write_file", session="f", path="in/a.json", content='{"é": 1}')
    agent.says("write_file", session="f", path="b", content="/wA=", encoding="base64")
    assert (
        agent.run("open('in/a.json').read(), open('b', 'rb').read()", session="f")
        == """('{"é": 1}', b'\\xff\\x00')"""
    )
    assert agent.says("read_file", session="f", path="b") == "/wA="
    listed = agent.says("list_files", session="f", path="in")
    assert re.fullmatch(r" +9 [-\d]+ [:\d]+ a\.json", listed)
    assert agent.says("list_files", session="f", path="in", offset=1) == "[nothing]"
    assert agent.says("remove", session="f", path="in") == "Removed in."
    assert "No such file" in agent.says("list_files", session="f", path="in", failing=True)
    assert "inside the working folder" in agent.says(
        "read_file", session="f", path="../b", failing=True
    )
    assert "not base64" in agent.says(
        "write_file", session="f", path="c", content="!", encoding="base64", failing=True
    )
    text, image = agent(
        "execute", code=PLOT.replace("plt.show", "plt.savefig('p.png'); plt.show"), session="f"
    ).content
    assert (text.text, image.mime_type) == ("[image 1]\n[files written: p.png]", "image/png")
    assert base64.b64decode(image.data).startswith(b"\x89PNG")
    assert agent("read_file", session="f", path="p.png").content[0].type == "image"
    fake = "display({'image/png': 'bm8=', 'text/plain': 'no image'}, raw=True)"
    assert [each.type for each in agent("execute", code=fake, session="f").content] == ["text"]
    many = agent(
        "execute",
        code="from IPython.display import Image\nfor _ in range(6): display(Image('p.png'))",
        session="f",
    )
    offset = int(re.search(r"2 more images: .*offset=(\d+)", many.content[0].text)[1])
    rest = agent("read_output", handle=handle_in(many.content[0].text), offset=offset)
    assert (len(many.content), len(rest.content)) == (5, 3)


def test_long_output_is_trimmed_and_the_rest_can_be_read(agent):
    said = agent.run("for n in range(9000): print(n)")
    assert len(said) < MAX_TEXT + 200 and said.startswith("0\n1\n") and said.endswith("8999")
    whole, offset = "", 0
    while offset is not None:
        text, _, note = agent.says("read_output", handle=handle_in(said), offset=offset).rpartition(
            "\n"
        )
        following = re.search(r"offset=(\d+)", note)
        whole += text.ljust(int(following[1]) - offset, "\n") if following else text
        offset = following and int(following[1])
    assert whole.split() == [*map(str, range(9000))]


def test_a_long_cell_gives_a_handle_to_poll_and_to_stop(agent):
    tools = {tool.name: tool for tool in agent.portal.call(agent.client.list_tools).tools}
    assert tools["code_execute"].input_schema["properties"]["wait"]["default"] == 30
    said = agent.run(
        "import time; x = 1; print('early', flush=True); time.sleep(100)", session="slow", wait=0
    )
    handle, told = handle_in(said), [said]
    wait_for(
        lambda: (
            told.append(agent.says("read_output", handle=handle, wait=0.05))
            or "early" in "".join(told)
        )
    )
    assert agent.says("read_output", handle=handle, wait=0).startswith("[still running after")
    queued = agent.run("x = 2", session="slow", wait=0)
    assert "waiting for the session's earlier cell" in queued
    assert handle_in(agent.says("checkpoint", session="slow", failing=True)) == handle
    assert "before it began" in agent.says("stop", handle=handle_in(queued))
    assert agent.says("stop", handle=handle).endswith("interrupted. Its state is kept]")
    assert agent.run("x", session="slow") == "1"
    assert "no cell has the handle" in agent.says("stop", handle="none", failing=True)


def test_packages_join_a_new_session_and_an_open_one(agent):
    assert agent.run("import early; x = early.who; x", session="p", packages=["early"]) == "'early'"
    assert (
        agent.run("import late; x, late.who", session="p", packages=["late"]) == "('early', 'late')"
    )
    assert "packages of the server's index" in agent.run(
        "1", packages=["a @ file:///a"], failing=True
    )


def test_a_person_can_reach_the_sessions_of_an_agent_on_stdio(agent):
    agent.run("x = 'mine'", session="work")
    with kp.connect(re.search(r"http://\S+", agent.log.read_text())[0]) as pool:
        assert pool.session(name="work@stdio").get("x") == "mine"


@pytest.mark.parametrize("queries", [("", ""), ("?client=a", "?client=b")])
def test_names_and_handles_are_private_to_a_client_unless_shared(server, queries):
    with over_http(server, queries[0]) as first, over_http(server, queries[1]) as second:
        handle = handle_in(first.run("x = 1; print('x' * 9000)", session="work"))
        first.run("x = 2", session="shared:work")
        assert "NameError" in second.run("x", session="work", failing=True)
        assert second.run("x", session="shared:work") == "2"
        second.says("read_output", handle=handle, failing=True)
        theirs = next(each["name"] for each in server.call("GET", "/api/sessions"))
        assert "cannot name a session" in second.run("x", session=theirs, failing=True)
        assert [each["session"] for each in json.loads(second.says("list_sessions"))] == [
            "shared:work",
            "work",
        ]
        second.says("close", session="shared:work")
    if queries[0]:  # such a client can come back
        for query in queries:
            with over_http(server, query) as again:
                again.says("close", session="work")
    wait_for(lambda: not server.call("GET", "/api/sessions"))


def test_a_cell_with_no_session_ends_with_its_client(server):
    with over_http(server) as leaving:
        leaving.run("while True: pass", wait=0)
    wait_for(lambda: not server.call("GET", "/api/sessions"))


def test_a_client_with_no_identity_has_no_private_session(server):
    with over_http(server, mode="2026-07-28") as nameless:
        assert nameless.run("6 * 7") == "42"
        assert "add ?client=NAME" in nameless.run("1", session="work", failing=True)


@pytest.mark.parametrize("end", ["its input closes", "a signal"])
def test_it_ends_and_leaves_nothing(end, tmp_path):
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    call = {"name": "code_execute", "arguments": {"code": "while True: pass", "wait": 0}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, *COMMAND, "--drain", "0"], cwd=tmp_path, **pipes
    ) as started:
        for number, (method, params) in enumerate([("initialize", hello), ("tools/call", call)]):
            print(
                json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}),
                file=started.stdin,
                flush=True,
            )
            assert "result" in json.loads(started.stdout.readline())
        family = descendants(started.pid)
        started.send_signal(signal.SIGTERM) if end == "a signal" else started.stdin.close()
        assert started.wait(PATIENCE) == 0
    assert family and not running(family)


def test_a_notebook_starts_in_its_own_folder(agent):
    text = "# %%\nprint(open('data').read())\n"
    agent.says("write_file", session="inner", path="in/a.py", content=text)
    for data in ("tweet", "chirp"):
        agent.says("write_file", session="inner", path="in/data", content=data)
        assert data in agent.says("run_notebook", session="inner", path="in/a.py")
    agent.says("close", session="inner")


def test_an_edited_notebook_runs_only_from_its_edit(agent):
    def run(last, **more):
        text = f"# %%\nimport os; print(open('data').read())\n# %%\nitems = [1]\n# %%\n{last}\n"
        agent.says("write_file", session="nb", path="a.py", content=text)
        return agent.says("run_notebook", session="nb", path="a.py", **more)

    agent.says("write_file", session="nb", path="data", content="tweet")
    assert run("items").startswith("[cell 1]\ntweet\n[cell 3]\n[1]\n[Ran 3 of its code cells")
    said = run("items.append(2); 1 / 0", failing=True)
    assert "tweet" not in said and "ZeroDivisionError" in said and "Kept the first 2" in said
    assert run("items + [3]", output="out.ipynb").startswith("[cell 3]\n[1, 3]\n[Kept the first 2")
    assert "tweet" in agent.says("read_file", session="nb", path="out.ipynb")
    assert "items + [3]" in agent.says("read_file", session="nb", path="a.py")
    handle = re.search(r'handle="(\w+)"', run("import time; time.sleep(100)", wait=0))[1]
    assert "interrupted" in agent.says("stop", handle=handle)
    said = agent.says("run_notebook", failing=True, session="nb", path="../a.py")
    assert "inside the working folder" in said
    agent.says("close", session="nb")


def test_with_undo_an_agent_can_take_a_cell_back(tmp_path):
    flags = [*COMMAND, "--undo", "2"]
    server = StdioServerParameters(
        command=sys.executable, args=flags, env={**os.environ}, cwd=tmp_path
    )
    with connected(lambda: stdio_client(server, errlog=subprocess.DEVNULL)) as agent:
        for code in ("rows = [1, 2]", "rows.clear()"):
            agent.run(code, session="a")
        assert "rows.clear()" in agent.says("undo", session="a")
        assert agent.run("rows", session="a") == "[1, 2]"
