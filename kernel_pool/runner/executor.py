"""Takes a job from its file to its saved result, through the cache or a session."""

import base64
import contextlib
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidRequest, KernelStartError
from ..formats import notebook_file
from ..kernels.family import Preload
from ..kernels.languages import PYTHON
from ..machine import cache_folder
from ..pool.pool import AsyncPool
from ..session.session import AsyncSession
from . import planning, preloads
from .cache.passes import Passes
from .conventions import Plan
from .job import Job, Plot
from .notebook import AfterCell, Head, NotebookRun, Observer
from .options import Options
from .planning import History
from .sweeps import Sweep

if TYPE_CHECKING:
    from .post_mortem import PostMortem

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_PLOTS_EACH, _PLOTS_SIZE = 24, 48 << 20


class Executor:
    def __init__(self, options: Options, width: int, hooks: Sequence[Any]) -> None:
        self._options = options
        hooks = [options.secrets, *hooks] if options.secrets else hooks
        self._pool = AsyncPool(warm=0, max_sessions=width, hooks=hooks, audit=options.audit)
        options.secrets.follow(self._pool.hooks)
        self.launcher = self._pool._launcher
        self.history = History(options.cache or cache_folder())
        self._passes = options.cache and Passes(options.cache, options, self.launcher)
        self._began = time.perf_counter()
        self._checked_bytecode = False
        self._room_for_plots = _PLOTS_SIZE

    async def is_cached(self, job: Job) -> bool:
        """Whether the job's last pass still holds, with the files as they are now."""
        try:
            return bool(self._passes and await self._passes.find(job, self._loader(job)))
        except (InvalidRequest, KernelStartError):  # its run will meet the same
            return False

    async def run(
        self, job: Job, observer: Observer, *, alone: bool, sweep: Sweep | None = None
    ) -> None:
        """Run a job, which records its own failure. Only what would fail every job is raised.

        A cached pass is used only if the job runs `alone`, with no other notebook to change its
        files.
        """
        try:
            with self.recording(job):
                if sweep:
                    await self._run_in_sweep(job, observer, sweep)
                elif not (alone and await self._from_cache(job)):
                    await self._run(job, observer)
        finally:
            if sweep:
                sweep.end(job)
        self.history.note(job)

    @contextlib.contextmanager
    def recording(self, job: Job) -> Iterator[None]:
        """Note in the job how long the block took, and why the notebook could not be run."""
        began = time.perf_counter()
        job.start = began - self._began
        try:
            yield
        except (InvalidRequest, KernelStartError) as error:
            job.error = type(error)(self._options.secrets.mask(str(error)))
        finally:
            job.seconds = time.perf_counter() - began

    def forget(self, job: Job) -> None:
        """Free the room of a job that no report will show any more."""
        self._room_for_plots += sum(len(each.base64) for each in job.plots)
        job.plots = []

    async def close(self) -> None:
        self.history.save()
        if self._passes:
            self._passes.close()
        await self._pool.close()

    def _loader(self, job: Job) -> Callable[[], Plan]:
        return lambda: planning.load(job, self._options)

    async def _from_cache(self, job: Job) -> bool:
        found = self._passes and await self._passes.find(job, self._loader(job))
        if not self._passes or not found:
            return False
        if job.target.save_as or self._options.keep_plots:
            plan = planning.load(job, self._options)
            if not self._passes.restore(found, plan):
                return False
            self._options.secrets.mask_results(plan.notebook)
            self.keep(job, plan)
        job.progress, job.cached = found.progress, True
        return True

    async def _run(self, job: Job, observer: Observer) -> None:
        plan, passes = planning.load(job, self._options), self._passes
        session, preload = await self.open(job)
        try:
            async with session:
                watch = passes and await passes.watch(job, plan, session, preload)
                await self.run_cells(job, plan, session, observer)
                if watch:
                    await watch.take_report(session)
            if passes and watch:
                await passes.store(job, plan, watch)
        finally:
            if job.ran:
                self.keep(job, plan)
        await self._check_bytecode(job)

    async def _run_in_sweep(self, job: Job, observer: Observer, sweep: Sweep) -> None:
        plan = planning.load(job, self._options)
        fork = await sweep.branch(job, plan)
        session = await self._pool._registry.adopt(fork) if fork else (await self.open(job))[0]
        try:
            async with session:
                pause = await sweep.begin(job, plan, session)
                await self.run_cells(job, plan, session, observer, fork and sweep.head, pause)
                await sweep.check(job, session, self._options.secrets)
        finally:
            if job.ran:
                self.keep(job, plan)

    async def open(self, job: Job) -> tuple[AsyncSession, Preload]:
        preload = await preloads.usable(self.launcher, job.policy, job.stages)
        opening = self._pool._open(job.language, job.policy, None, notebook_preload=preload)
        return await opening, preload

    async def run_cells(
        self,
        job: Job,
        plan: Plan,
        session: AsyncSession,
        observer: Observer,
        head: Head | None = None,
        pause: AfterCell | None = None,
        *,
        saves_early: bool = False,
    ) -> None:
        """With `saves_early`, the outputs are also saved before the kernel is given time to end."""
        context, kernel, options = session._context, session._state.main.kernel, self._options
        context.origin.notebook = job.name
        job.sandbox = kernel.sandbox.name
        job.declared.check_python(kernel.language_info.get("version"))
        about = options.rules, options.secrets, job.progress, observer, job.caller
        run = NotebookRun(session, plan, *about)
        post_mortem, examined = self._post_mortem(job, plan, session), 0.0
        if post_mortem and not head:  # a fork goes on with its leader's
            await post_mortem.begin()
        if options.coverage and not head:
            await options.coverage.begin(job, session)

        async def before_the_end() -> None:
            nonlocal examined
            if saves_early and (path := job.target.save_as) and path != job.target.source:
                run.fold()
                with contextlib.suppress(InvalidRequest):  # `keep` will tell
                    self._save(job, plan, path)
            if options.coverage:
                await options.coverage.collect(job, session)
            if post_mortem:
                began = time.perf_counter()
                await post_mortem.examine()
                examined = time.perf_counter() - began
                run.began += examined  # or --notebook-timeout would leave exit handlers no time

        try:
            await run.run(head, pause, before_the_end)
            if post_mortem:
                post_mortem.end()
        finally:
            run.mark()
            job.ran = bool(job.progress.cells) or not job.progress.interrupted
            job.setup = run.began - examined - self._began - job.start
            job.denied = list(context.safeguards.denied)

    def _post_mortem(self, job: Job, plan: Plan, session: AsyncSession) -> "PostMortem | None":
        show, terminal = self._options.show_locals, self._options.debugger
        if not (show or terminal):
            return None
        from .post_mortem import PostMortem  # not at start-up, since few runs need it

        return PostMortem(job, plan, session, show, terminal)

    def keep(self, job: Job, plan: Plan) -> None:
        if self._options.keep_plots:
            self._keep_plots(job, plan)
        if save_as := job.target.save_as:
            try:
                self._save(job, plan, save_as)
            except InvalidRequest as error:
                job.error = error

    def _save(self, job: Job, plan: Plan, path: Path) -> None:
        if path != job.target.source:  # the user's own code is never changed
            for cell in plan.notebook["cells"]:
                cell["source"] = self._options.secrets.mask(cell["source"], pieces=False)
        elif planning.stamp(path) != plan.stamp:
            raise InvalidRequest("it was edited while it ran, and is left as it is; run it again")
        notebook_file.write(plan.notebook, path)

    def _keep_plots(self, job: Job, plan: Plan) -> None:
        for step in plan.steps:
            for data in (output.get("data", {}) for output in step.cell["outputs"]):
                if mime := next((mime for mime in _PICTURES if mime in data), None):
                    text = data[mime]
                    if "svg" in mime:
                        text = base64.b64encode(text.encode(errors="replace")).decode()
                    if len(job.plots) < _PLOTS_EACH and len(text) <= self._room_for_plots:
                        self._room_for_plots -= len(text)
                        job.plots.append(Plot(step.number, mime, text))

    async def _check_bytecode(self, job: Job) -> None:
        if job.language is PYTHON and not self._checked_bytecode:
            self._checked_bytecode = True
            template = await self.launcher.template(PYTHON, job.policy, Preload())
            if template and (folder := template.report.uncompiled):
                command = f"python -m compileall -qj0 {shlex.quote(folder)}"
                job.notices.append(
                    f"starts slowly, as its packages have no bytecode; run {command}"
                )
