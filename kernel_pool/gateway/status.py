"""The routes that say how the server is doing."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..formats.page import html_page
from ..formats.text_file import read_text
from ..service import methods
from ..service.service import Service
from ..session.monitor import Stats
from . import reference
from .sessions import TheService, shown_policy

router = APIRouter(tags=["Server"])

_VERSION = version("kernel-pool")


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", openapi_extra={"security": []})
async def health(service: TheService) -> Response:
    """The one route that needs no token. 503 while the server is stopping."""
    draining = service.sessions.draining
    return JSONResponse({"status": "draining" if draining else "ok"}, 503 if draining else 200)


@router.get("/api")
async def describe(service: TheService) -> dict[str, Any]:
    """The server's version, its policy and the settings of its pool."""
    pool = service.sessions.pool
    return {
        "version": _VERSION,
        "policy": shown_policy(pool.policy),
        "preload": pool.preload,
        "warm": pool.warm,
        "max_sessions": pool.max_sessions,
        "hooks": [getattr(hook, "name", type(hook).__name__) for hook in pool.hooks],
        "rich": methods.readable(),
    }


@router.get("/api/stats")
async def stats(service: TheService) -> Stats:
    return service.sessions.pool.stats()


@router.get("/api/recent")
async def recent_cells(service: TheService, after: int = 0) -> list[dict[str, Any]]:
    """The last 50 cells, cut short. `after` is the last `number` seen."""
    return service.sessions.recent.after(after)


@router.get("/metrics", response_class=Response)
async def metrics(service: TheService) -> Response:
    """The server's metrics, in Prometheus's text format."""
    return Response(generate_latest(_Collector(service)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/", response_class=HTMLResponse)
async def status_page() -> Response:
    return _page("kpool", _file("status.html"), _file("status.js"))


@router.get("/docs", response_class=HTMLResponse)
async def reference_page(request: Request) -> Response:
    """This page. `/openapi.json` has the same for programs."""
    return _page("kpool API", reference.render(request.app.openapi()), "")


def _file(name: str) -> str:
    return read_text(Path(__file__).with_name(name))


def _page(title: str, body: str, script: str) -> Response:
    # A browser obeys this one rule only in a header. The page itself has the others.
    headers = {"content-security-policy": "frame-ancestors 'none'"}
    return HTMLResponse(html_page(title, [body], _file("page.css"), script), headers=headers)


class _Collector:
    def __init__(self, service: Service) -> None:
        self._sessions = service.sessions

    def collect(self) -> Iterator[Metric]:
        pool = self._sessions.pool
        now = pool.stats()
        for name, about, value in (
            ("sessions", "Open sessions.", now.sessions),
            ("sessions_max", "The limit on them.", pool.max_sessions),
            ("sessions_busy", "Those running a cell.", sum(each.busy for each in now.live)),
            ("warm_kernels", "Kernels that are ready.", now.warm),
            ("memory_bytes", "Of all sandboxes.", pool._registry.memory_mb() * 2**20),
        ):
            yield GaugeMetricFamily(f"kpool_{name}", about, value)
        for name, about, value in (
            ("warm_hits", "Sessions that found a warm kernel.", now.warm_hits),
            ("cold_starts", "Sessions that did not.", now.cold_starts),
            ("forks", "Sessions forked from another.", now.forks),
            ("culled", "Sessions closed for being idle.", self._sessions.culled),
        ):
            yield CounterMetricFamily(f"kpool_{name}", about, value)
        cells = CounterMetricFamily("kpool_cells", "Cells by status.", labels=["status"])
        for status, count in now.cells.items():
            cells.add_metric([status], count)
        yield cells
        for name, timings in (("cell", pool._monitor.run), ("start", pool._monitor.start)):
            summary = Metric(f"kpool_{name}_seconds", "Quantiles are of the last 1,024.", "summary")
            latency = timings.summary()
            for share, value in (("0.5", latency.p50), ("0.95", latency.p95), ("1", latency.max)):
                summary.add_sample(summary.name, {"quantile": share}, value / 1000)
            summary.add_sample(f"{summary.name}_count", {}, latency.count)
            summary.add_sample(f"{summary.name}_sum", {}, timings.total / 1000)
            yield summary
