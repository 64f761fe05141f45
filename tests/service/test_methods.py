"""A new method of a session takes one implementation, and one line for each front end."""

import contextlib
import datetime
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio.from_thread
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import kernel_pool as kp
from front_ends import TOKEN
from kernel_pool import AsyncSession, Checkpoint
from kernel_pool.agents import server as mcp_server
from kernel_pool.agents import tools as built_in
from kernel_pool.gateway import server as gateway_server
from kernel_pool.gateway import sessions as routes
from kernel_pool.remote.session import AsyncRemoteSession, _remote
from kernel_pool.service.methods import Method
from kernel_pool.service.service import running
from kernel_pool.session.blocking import _blocking
from support import PATIENCE, succeeds

LIMIT = 100


@dataclass(frozen=True)
class Tally:
    equal: list[str]
    timeout: float | None


async def tally(
    self, other: AsyncSession, names: Iterable[str], value: Any, *, timeout: float | None = None
) -> Tally:
    """The variables of another session that have some value.

    Only `names` are looked at.
    """
    return Tally([name for name in names if await other.get(name) == value], timeout)


@dataclass
class Served:
    url: str
    http: httpx2.Client
    portal: Any
    agent: Client

    def tool(self, name, **arguments):
        return self.portal.call(self.agent.call_tool, name, arguments)


@contextlib.asynccontextmanager
async def gateway_with_an_agent():
    access = gateway_server.Access(0, TOKEN, (), 1 << 20, shows_token=False)
    pool = kp.AsyncPool(kp.Policy(timeout=LIMIT), warm=0)
    with gateway_server.listen(0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            running(pool, None, False) as service,
            gateway_server.serving(service, listener, access),
            httpx2.AsyncClient(
                headers={"authorization": f"token {TOKEN}"}, trust_env=False, timeout=PATIENCE
            ) as http,
            Client(streamable_http_client(f"{url}/mcp?client=one", http_client=http)) as agent,
        ):
            yield url, agent


@pytest.fixture(scope="module")
def served():
    """A gateway in this process, with `tally` added as CONTRIBUTING.md says."""

    def register(tools):
        built_in.register(tools)
        tools._method(AsyncSession.tally, read_only=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routes.router, "routes", [*routes.router.routes])
        patch.setattr(AsyncSession, "tally", tally, raising=False)

        patch.setattr(kp.Session, "tally", _blocking(AsyncSession.tally), raising=False)
        routes.route(AsyncSession.tally)
        patch.setattr(AsyncRemoteSession, "tally", _remote(AsyncSession.tally), raising=False)
        patch.setattr(mcp_server, "register", register)

        headers = {"authorization": f"token {TOKEN}"}
        with (
            anyio.from_thread.start_blocking_portal() as portal,
            portal.wrap_async_context_manager(gateway_with_an_agent()) as (url, agent),
            httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=PATIENCE) as http,
        ):
            yield Served(url, http, portal, agent)


def check_in_python(pool):
    with pool.session() as session, pool.session() as other:
        succeeds(other, "import datetime; day, n = datetime.date(2026, 1, 2), 1")
        day = datetime.date(2026, 1, 2)
        assert session.tally(other, ("day", "n"), day, timeout=5) == Tally(["day"], 5)


def test_the_blocking_session_has_it(served, pool):
    check_in_python(pool)


def test_the_remote_client_has_it(served):
    with kp.connect(served.url, TOKEN) as pool:
        check_in_python(pool)
        session = pool.session()
        with pytest.raises(kp.InvalidRequest, match=f"ask for {LIMIT} at most"):
            session.tally(session, [], 1, timeout=float("inf"))
        with pytest.raises(kp.InvalidRequest, match="other must be another session"):
            session.tally("other", [], 1)


def test_the_gateway_has_it(served):
    def post(**changes):
        body = {"other": "a", "names": ["x", "y"], "value": {"$": "tuple", "v": [1]}, **changes}
        return served.http.post("/api/sessions/a/tally", json=body)

    served.http.post("/api/execute", json={"code": "x, y = (1,), [1]", "session": "a"})
    assert post().json() == {"equal": ["x"], "timeout": LIMIT}
    wrong = [{"names": 5}, {"extra": 1}, {"timeout": 0}, {"timeout": LIMIT + 1}, {"other": "none"}]
    assert [post(**each).status_code for each in wrong] == [400, 400, 400, 403, 404]
    document = served.http.get("/openapi.json").json()
    described = document["paths"]["/api/sessions/{session}/tally"]["post"]
    assert described["description"] == "The variables of another session that have some value."
    body = document["components"]["schemas"]["TallyArguments"]
    assert body["required"] == ["other", "names", "value"]


def test_an_agent_has_it_and_reaches_only_its_own_sessions(served):
    served.tool("code_execute", code="x, y = 1, 2", session="mine")
    served.http.post("/api/execute", json={"code": "x = 1", "session": "theirs"})
    arguments = {"session": "mine", "names": ["x", "y"], "value": 2}
    answer = served.tool("code_tally", other="mine", **arguments).content[0].text
    assert json.loads(answer) == {"equal": ["y"], "timeout": LIMIT}
    assert "is not open" in served.tool("code_tally", other="theirs", **arguments).content[0].text
    assert served.tool("code_tally", other="mine", timeout=LIMIT + 1, **arguments).is_error
    listed = served.portal.call(served.agent.list_tools).tools
    [schema] = [each.input_schema for each in listed if each.name == "code_tally"]
    assert [*schema["properties"]] == ["session", "other", "names", "value", "timeout"]
    assert schema["properties"]["names"]["description"] == "Only `names` are looked at."


@pytest.mark.parametrize("hint", [Path, str | Path, kp.Policy, Callable, bytes, list[Checkpoint]])
@pytest.mark.quick
def test_what_cannot_travel_safely_is_refused_when_the_method_is_offered(hint):
    async def method(self, given: hint) -> None: ...

    with pytest.raises(TypeError, match="method needs its own code"):
        Method(method)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_result_that_does_not_match_its_annotation_is_a_clear_error(served, monkeypatch):
    monkeypatch.setattr(f"{__name__}.Tally", lambda *_: None)
    said = r"the server's tally returned None, which does not match its annotation, \S*Tally;"
    with kp.connect(served.url, TOKEN) as pool, pool.session() as session:
        with pytest.raises(kp.KernelPoolError, match=said):
            session.tally(session, [], 1)
        assert session.run("1 + 1").value == 2


def test_the_starred_arguments_of_a_call_are_checked(served):
    served.http.post("/api/sessions", json={"name": "c"})
    for field, said in (("arguments", "must be a list"), ("keywords", "must be an object")):
        answer = served.http.post("/api/sessions/c/call", json={"name": "abs", field: 1})
        assert (answer.status_code, said in answer.json()["message"]) == (400, True)
