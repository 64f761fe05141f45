"""Jupyter's REST and WebSocket API for kernels, as `jupyter lab --gateway-url` uses it."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response, WebSocket
from pydantic import BaseModel
from starlette.requests import HTTPConnection

from ..errors import KernelPoolError, PoolBusy
from ..jupyter import specs
from ..kernels import languages
from ..kernels.languages import BUILT_IN, PYTHON, Language
from ..service.refusals import NotFound
from ..service.service import Service
from ..service.sessions import Hosted
from .channels import Channels
from .guard import response_for
from .sessions import TheService

router = APIRouter(tags=["Jupyter"])

_ATTACH = "session-"
_MAX_VIEWS = 32


class NewKernel(BaseModel):
    """Jupyter also sends `env`, which is ignored, since a client may not grant variables."""

    name: str | None = None


async def _kernel(id: str, connection: HTTPConnection) -> Channels:
    if found := connection.app.state.kernels.get(id):
        return found
    raise NotFound(
        "no kernel has that id: if it was idle, or the server has restarted, its state is lost; "
        "start another"
    )


TheKernel = Annotated[Channels, Depends(_kernel)]


@router.get("/api/kernelspecs")
async def list_kernelspecs(service: TheService, user: str = "") -> dict[str, Any]:
    """A kernelspec for each language, and one that attaches to each named session."""
    if "/" in user:  # with KERNEL_USERNAME set, Jupyter puts the name there
        return await get_kernelspec(user.rpartition("/")[2], service)
    return {"default": specs.name_of(PYTHON), "kernelspecs": _offered(service)}


@router.get("/api/kernelspecs/{name}")
async def get_kernelspec(name: str, service: TheService) -> dict[str, Any]:
    return _offer(name, *_meaning(name, service))


@router.get("/kernelspecs/{name}/{file}", response_class=Response)
async def get_kernelspec_logo(name: str, file: str, service: TheService) -> Response:
    language, _ = _meaning(name, service)
    if file != specs.LOGO:
        raise NotFound(f"a kernelspec has only {specs.LOGO}")
    return Response(specs.logo(language), media_type="image/svg+xml")


@router.get("/api/kernels")
async def list_kernels(connection: HTTPConnection) -> list[dict[str, Any]]:
    return [each.model() for each in connection.app.state.kernels.values()]


@router.post("/api/kernels", status_code=201)
async def start_kernel(
    service: TheService,
    connection: HTTPConnection,
    response: Response,
    body: NewKernel | None = None,
) -> dict[str, Any]:
    name = (body and body.name) or specs.name_of(PYTHON)
    language, existing = _meaning(name, service)
    if existing and len(existing.viewers) >= _MAX_VIEWS:
        raise PoolBusy(f"{_MAX_VIEWS} kernels are attached to this session; shut some down")
    hosted = existing or await service.sessions.open(language.name)
    kernel = Channels(name, hosted, service.sessions, not existing, connection.app.state.kernels)
    response.headers["location"] = f"/api/kernels/{kernel.id}"
    return kernel.model()


@router.get("/api/kernels/{id}")
async def get_kernel(kernel: TheKernel) -> dict[str, Any]:
    return kernel.model()


@router.delete("/api/kernels/{id}", status_code=204)
async def shut_down_kernel(kernel: TheKernel) -> None:
    """Shut a kernel down. If it was attached to a session, that stays open."""
    await kernel.shut_down()


@router.post("/api/kernels/{id}/interrupt", status_code=204)
async def interrupt_kernel(kernel: TheKernel) -> None:
    kernel.hosted.interrupt()


@router.post("/api/kernels/{id}/restart")
async def restart_kernel(kernel: TheKernel) -> dict[str, Any]:
    await kernel.hosted.restart()
    return kernel.model()


@router.websocket("/api/kernels/{id}/channels")
async def channels(socket: WebSocket, id: str, session_id: str = "") -> None:
    try:
        await (await _kernel(id, socket)).serve(socket, session_id[:256])
    except KernelPoolError as error:
        await socket.send_denial_response(response_for(error))


def _meaning(name: str, service: Service) -> tuple[Language, Hosted | None]:
    if name.startswith(_ATTACH):
        hosted = service.sessions.find(name.removeprefix(_ATTACH))
        return hosted.language, hosted
    if language := languages.built_in(name):
        return language, None
    known = ", ".join(specs.name_of(each) for each in BUILT_IN)
    raise NotFound(f"no kernel is named {name[:80]!r}; use one of {known}")


def _offered(service: Service) -> dict[str, Any]:
    found: dict[str, tuple[Language, Hosted | None]] = {
        specs.name_of(each): (each, None) for each in BUILT_IN
    }
    for hosted in (each for each in service.sessions.all() if each.live.name):
        found[f"{_ATTACH}{hosted.live.id}"] = hosted.language, hosted
    return {name: _offer(name, *meaning) for name, meaning in found.items()}


def _offer(name: str, language: Language, hosted: Hosted | None) -> dict[str, Any]:
    spec = specs.spec(language, None, [], pooled=False)
    if hosted:
        spec["display_name"] = (
            f"{hosted.live.name or hosted.live.id} (live {language.name} session)"
        )
    return {
        "name": name,
        "spec": spec,
        "resources": {"logo-svg": f"/kernelspecs/{name}/{specs.LOGO}"},
    }
