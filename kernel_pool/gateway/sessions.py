"""The routes of sessions: opening and closing them, and their methods."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, Depends, Query, Response
from pydantic import Field
from starlette.requests import HTTPConnection

from ..formats import notebook_file
from ..policy import Policy
from ..runner import in_session
from ..runner.resuming import Place
from ..service.methods import Body, Method
from ..service.service import Service
from ..service.sessions import Hosted
from ..session.session import AsyncSession
from ..state.checkpoints import Checkpoint
from .guard import AnyText

router = APIRouter(prefix="/api/sessions", tags=["Sessions"])

Rich = Annotated[str, Query(description="What the client can read of `array,parquet`.")]


class NewSession(Body):
    language: str | None = None
    """The default is Python."""
    name: str | None = None
    """If a session of this name is open, it is returned instead of a new one."""
    policy: Policy | None = None
    """The fields of the server's policy to tighten."""


class SessionInfo(Body):
    id: str
    name: str | None
    language: str
    policy: Policy
    """The session's policy, without the values of its environment variables."""
    parent: str | None
    children: list[str]
    busy: bool
    pinned: bool
    read_only: bool
    left_behind: list[str]


async def _service(connection: HTTPConnection) -> Service:
    return connection.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def _session(
    session: Annotated[str, fastapi.Path(description="Its id or its name.")], service: TheService
) -> Hosted:
    return service.sessions.find(session)


TheSession = Annotated[Hosted, Depends(_session)]


def shown_policy(policy: Policy) -> Policy:
    return policy.model_copy(update={"env": dict.fromkeys(policy.env)})


def _info(hosted: Hosted) -> SessionInfo:
    live = hosted.live
    return SessionInfo(
        id=live.id,
        name=live.name,
        language=live.language,
        policy=shown_policy(live.policy),
        parent=live.parent and live.parent.id,
        children=[each.id for each in live.children],
        busy=hosted.busy,
        pinned=live.pinned,
        read_only=live.read_only,
        left_behind=[*live.left_behind],
    )


@router.get("")
async def list_sessions(service: TheService) -> list[SessionInfo]:
    """Every open session, whether it was opened by HTTP, Jupyter or MCP."""
    return [*map(_info, service.sessions.all())]


@router.post("", status_code=201)
async def open_session(service: TheService, body: NewSession | None = None) -> SessionInfo:
    body = body or NewSession()
    return _info(await service.sessions.open(body.language, body.name, body.policy))


@router.get("/{session}")
async def get_session(hosted: TheSession) -> SessionInfo:
    return _info(hosted)


@router.delete("/{session}", status_code=204)
async def close_session(hosted: TheSession, service: TheService) -> None:
    """End the session's kernel and delete its private folders."""
    await service.sessions.close(hosted)


def route(function: Callable[..., Any]) -> None:
    """Give a method of `AsyncSession` its route. `service/methods.py` says how it is called."""
    method = Method(function)
    model = method.body_model()
    creates = method.opens_session or method.returns is Checkpoint
    status = 204 if method.returns is type(None) else 201 if creates else 200

    async def endpoint(
        hosted: Hosted, service: Service, body: Body | None = None, rich: str = "", **in_path: str
    ) -> Any:
        fields = dict(body or model()) | in_path if model else in_path
        sessions = service.sessions
        given = await method.receive(hosted.live, fields, lambda key: sessions.find(key).use())
        result = await sessions.call(hosted, method, given)
        if method.opens_session:
            return _info(result)
        if status == 204:
            return None
        return AnyText(await method.answer(result, given.arguments, rich.split(",")), status)

    setattr(endpoint, "__signature__", _route_signature(method, model))  # noqa: B010
    router.add_api_route(
        f"/{{session}}/{method.path}",
        endpoint,
        methods=[method.verb],
        name=method.name,
        description=method.about,
        status_code=status,
        response_model=SessionInfo if method.opens_session else method.answer_type,
    )


def _route_signature(method: Method, model: type[Body] | None) -> inspect.Signature:
    """What FastAPI is to read from a request for this method."""

    def taking(name: str, annotation: Any, **default: Any) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(name, kind, annotation=annotation, **default)

    taken = [taking("hosted", TheSession), taking("service", TheService)]
    taken += [taking(name, str) for name in method.in_path]
    if model and any(field.is_required() for field in model.model_fields.values()):
        taken.append(taking("body", model))
    elif model:
        taken.append(taking("body", model | None, default=None))
    if method.returns is Any:
        taken.append(taking("rich", Rich, default=""))
    return inspect.Signature(taken)


route(AsyncSession.get)
route(AsyncSession.set)
route(AsyncSession.call)
route(AsyncSession.fork)
route(AsyncSession.checkpoint)
route(AsyncSession.rollback)
route(AsyncSession.undo)
route(AsyncSession.merge)
route(AsyncSession.pin)
route(AsyncSession.interrupt)
route(AsyncSession.restart)
route(AsyncSession.list_files)
route(AsyncSession.remove)


@router.delete("/{session}/checkpoints/{number}", status_code=204)
async def release_checkpoint(hosted: TheSession, number: int) -> None:
    hosted.control.find_checkpoint(number).release()


class NotebookToRun(Body):
    notebook: dict[str, Any]
    """As in an .ipynb file."""
    until: int | str | None = None
    """The number, id or tag of the last cell to run."""
    parameters: dict[str, Any] | None = None
    folder: Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=4096)] = ""
    """Where its cells start, below the working folder."""
    name: str = ""
    """Give each notebook of a session its own, so that the files which the others wrote stay."""


@router.post("/{session}/run_notebook", response_model=dict[str, Any])
async def run_notebook(hosted: TheSession, body: NotebookToRun) -> Response:
    """Run a notebook, from the first cell that has been affected since the last call."""
    how = body.until, body.parameters, Place(body.name, body.folder)
    return AnyText(vars(await in_session.run_notebook(hosted.use(), body.notebook, *how)))


@router.get("/{session}/notebook", response_model=dict[str, Any])
async def export_notebook(hosted: TheSession) -> Response:
    """The session's cells so far, with their outputs."""
    notebook = notebook_file.serialize(await hosted.live.to_notebook())
    return Response(notebook, media_type="application/json")
