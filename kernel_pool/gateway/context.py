"""What a route is given."""

from typing import Annotated

from fastapi import Depends, Path
from starlette.requests import HTTPConnection

from ..service.hosted import Hosted
from ..service.running import Service


async def _service(connection: HTTPConnection) -> Service:
    return connection.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def _session(
    session: Annotated[str, Path(description="Its id or its name.")], service: TheService
) -> Hosted:
    return service.sessions.find(session)


TheSession = Annotated[Hosted, Depends(_session)]
