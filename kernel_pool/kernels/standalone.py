"""Starts sessions that share no template: in containers, and in other packages' sandboxes."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from ..errors import InvalidRequest
from ..inside import owner, protocol
from ..result import SandboxInfo
from ..sandboxes import choice, git_tokens
from ..sandboxes.base import CannotStart, Plan
from ..sandboxes.cgroups import Cgroup
from ..sandboxes.docker import config, images
from ..sandboxes.docker.container import Container
from ..sandboxes.docker.daemon import Daemon, explained
from ..tasks import Tasks, in_thread
from .blueprints import Blueprint
from .keeper import Keeper
from .kernel import Kernel
from .link import Link, Listener, SocketLink, Supervisor
from .packages import indexes, project_indexes
from .proxy import Proxy
from .stamps import Basis

_IMAGES_KEPT = 256


class ContainerLink(Link):
    def __init__(self, api: Any, description: dict[str, Any], listener: Listener) -> None:
        super().__init__(listener, greeted=False)
        self._room = threading.Semaphore(4)  # reads that the loop has yet to take
        self.container = Container(api, description, self._on_output, self._on_end)

    def hang_up(self) -> None:
        self.container.end_input()

    def _write(self, data: bytes) -> int:
        return self.container.write(data)

    def _release(self) -> None:
        self.container.kill()

    def _on_output(self, data: bytes) -> None:
        while not self.closed.is_set() and not self._loop.is_closed():
            if self._room.acquire(timeout=0.1):
                self._from_thread(self._take, data)
                return

    def _take(self, data: bytes) -> None:
        self._room.release()
        self._received(data)

    def _on_end(self, out_of_memory: bool) -> None:
        self._from_thread(self.abort, "its sandbox ended", out_of_memory)

    def _from_thread(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:  # the loop has closed
            self.container.kill()


class Standalone:
    """Each `start_*` returns a kernel that is starting, and a function for its last output."""

    def __init__(self) -> None:
        self._supervisors: set[Supervisor] = set()
        self._connecting: asyncio.Task[Daemon] | None = None
        self._images: dict[tuple[object, ...], images.Image] = {}
        self._tasks = Tasks()
        self._guard = threading.Lock()
        self._daemon: Daemon | None = None
        self._closed = False

    async def daemon(self) -> Daemon:
        """Connect to Docker once. Raises CannotStart, and then the next call tries again."""
        task = self._connecting
        if task is None or (task.done() and not task.cancelled() and task.exception()):
            task = self._connecting = self._tasks.start(in_thread(self._connect))
        if not task.done():
            await asyncio.wait([task])
        if task.cancelled():
            raise CannotStart("the pool is closed")
        return task.result()

    def _connect(self) -> Daemon:
        daemon = Daemon()
        with self._guard:
            if self._closed:  # and nobody waited, since a silent engine takes a minute
                daemon.close()
            else:
                self._daemon = daemon
        return daemon

    async def image_id(self, blueprint: Blueprint) -> str | None:
        """The id of the image that the policy's name stands for now, if there is one."""
        if os.path.isabs(blueprint.python):
            return None
        name, api = blueprint.policy.image or images.DEFAULT, (await self.daemon()).api

        def look() -> str | None:
            from docker.errors import NotFound

            with explained(f"cannot look for the image {name}"), contextlib.suppress(NotFound):
                return api.inspect_image(name)["Id"]

        return await in_thread(look)

    async def prepare_docker(
        self, blueprint: Blueprint
    ) -> tuple[config.Design, images.Image, str | None]:
        """The container's design, our image, and the id of the user's image on which it builds."""
        daemon, policy = await self.daemon(), blueprint.policy
        own_root = os.path.isabs(blueprint.python)
        design = config.design(
            blueprint.grants, blueprint.limits, policy.oci_runtime, daemon.abilities, own_root
        )
        if own_root:
            key = (images.bare_root, design.links, design.user, dict(blueprint.grants.env)["USER"])
        elif files := [name for name in policy.packages if os.path.isabs(name)]:
            raise InvalidRequest(f"{files[0]} cannot be added to an image; put it on an index")
        else:
            project_indexes.check_project(policy)
            settings = tuple(indexes.for_image(policy.packages).items()) if policy.packages else ()
            key = (images.with_our_code, policy.image, policy.packages, settings, daemon.name)
        named = await self.image_id(blueprint)
        if (named, key) not in self._images:
            if len(self._images) >= _IMAGES_KEPT:
                self._images.clear()
            self._images[named, key] = await in_thread(key[0], daemon.api, *key[1:])
        return design, self._images[named, key], named

    async def start_docker(
        self, basis: Basis, modules: tuple[str, ...]
    ) -> tuple[Kernel, Callable[[], str]]:
        blueprint = basis.blueprint
        design, image, named = await self.prepare_docker(blueprint)
        daemon = await self.daemon()
        command = [blueprint.python, blueprint.boot, "standalone"]
        description = design.container(image, daemon.name, command, blueprint.split_variables()[0])
        gaps = design.unenforced + blueprint.limits.unenforced(design.hard)
        proxy = blueprint.new_proxy(shared_loopback=False)
        supervisor = Supervisor(
            lambda listener: ContainerLink(daemon.api, description, listener),
            replace(basis, image=named),
            SandboxInfo(name="docker", unenforced=gaps),
            proxy,
        )
        assert isinstance(supervisor.link, ContainerLink)
        container = supervisor.link.container

        async def clean_up() -> None:
            await supervisor.ended()
            while not container.gone:
                await asyncio.sleep(0.01)
            if not supervisor.isolated:  # its image may have been removed
                self._images.clear()

        self._own(supervisor, self._tasks.start(clean_up()))
        _tell(
            supervisor, blueprint, modules, proxy, design.hard, {**design.isolation, "meters": True}
        )
        return Kernel(supervisor), lambda: container.last_words

    def start_registered(
        self, name: str, basis: Basis, modules: tuple[str, ...]
    ) -> tuple[Kernel, Callable[[], str]]:
        sandbox, blueprint = choice.registered(name), basis.blueprint
        if blueprint.grants.cleaned:
            raise CannotStart(git_tokens.cannot_hide(blueprint.grants.cleaned[0][0]))
        early = [f"{name}={value}" for name, value in blueprint.split_variables()[0].items()]
        command = ["/usr/bin/env", "-i", *early, blueprint.python, blueprint.boot, "standalone"]
        argv, gaps = (
            sandbox.command(blueprint.grants, command),
            sandbox.unenforced(blueprint.grants),
        )
        cgroup = Cgroup(owner.new_name(), blueprint.limits.with_room_for_a_supervisor())
        try:
            plan = Plan(argv, {"PATH": os.environ.get("PATH", os.defpath)}, {})
            keeper = Keeper(plan, cgroup.name, cgroup.join_files, socket.SOCK_STREAM)
        except (CannotStart, OSError):
            self._tasks.start(cgroup.remove())
            raise
        # The cgroup is a backstop here. The watchdog holds the exact limits.
        hard = cgroup.hard - {"pids"}
        info = SandboxInfo(name=name, unenforced=[*gaps, *blueprint.limits.unenforced(hard)])
        proxy = blueprint.new_proxy(shared_loopback=True)
        supervisor = Supervisor(
            lambda listener: SocketLink(keeper.control, listener, greeted=False), basis, info, proxy
        )
        supervisor.was_out_of_memory = cgroup.has_killed

        async def clean_up() -> None:
            await supervisor.ended()
            await keeper.close()
            await cgroup.remove()

        self._own(supervisor, self._tasks.start(clean_up()))
        _tell(supervisor, blueprint, modules, proxy, hard, {})
        return Kernel(supervisor), lambda: keeper.last_words

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        await asyncio.gather(*(supervisor.close() for supervisor in list(self._supervisors)))
        await self._tasks.wait()
        with self._guard:
            self._closed = True
        if self._daemon:
            await in_thread(self._daemon.close)

    def _own(self, supervisor: Supervisor, cleaning: asyncio.Task[None]) -> None:
        self._supervisors.add(supervisor)
        cleaning.add_done_callback(lambda _: self._supervisors.discard(supervisor))


def _tell(
    supervisor: Supervisor,
    blueprint: Blueprint,
    modules: tuple[str, ...],
    proxy: Proxy | None,
    hard: Collection[str],
    isolation: dict[str, Any],
) -> None:
    env, session = blueprint.split_variables()[1], blueprint.session(hard, proxy)
    start = protocol.StartAlone(blueprint.build, isolation, env, modules, session)
    supervisor.link.send(protocol.CONTROL, 0, protocol.pack(start))
