"""Holds 100 live sessions on the gateway, of which a changing 20 are busy at any time.

Half are reached by Jupyter's WebSocket, and half by /api/execute. Each has a secret word and a count
of its cells in its state, and every cell prints both. Any other output, or any failure, is an error.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
import uuid

import httpx2
import psutil
from websockets.asyncio.client import connect

from report import describe_machine
from servers import TOKEN, channels, execute_request, serving

SESSIONS, BUSY, SECONDS, LINES = 100, 20, 30, 5
CELL = f"""cells += 1
for line in range({LINES}):
    sum(range(100_000)); __import__("time").sleep(0.1); print(word, cells, line, flush=True)"""


class Client:
    def __init__(self, http):
        self.http, self.word, self.cells, self.socket = http, uuid.uuid4().hex, 0, None

    async def open(self, url, by_websocket):
        if by_websocket:
            made = (await self.http.post("/api/kernels", json={})).raise_for_status()
            self.socket = await connect(channels(url, made.json()["id"]), proxy=None)
        await self.printed(f"word, cells = {self.word!r}, 0")

    async def printed(self, code):
        if not self.socket:
            answer = await self.http.post(
                "/api/execute", json={"code": code, "session": f"s{self.word}"}
            )
            result = answer.raise_for_status().json()
            assert result["ok"], result["message"]
            return result["stdout"] + result["stderr"]
        asked, frame = execute_request(code)
        await self.socket.send(frame)
        text = ""
        while True:
            message = json.loads(await self.socket.recv())
            assert message["parent_header"]["msg_id"] == asked, "a message of another cell"
            assert message["content"].get("status", "ok") == "ok", message["content"]
            text += message["content"].get("text", "")
            if message["content"].get("execution_state") == "idle":
                return text

    async def is_right(self):
        self.cells += 1
        expected = "".join(f"{self.word} {self.cells} {line}\n" for line in range(LINES))
        return await self.printed(CELL) == expected


async def load(url, server):
    limits = httpx2.Limits(max_keepalive_connections=2 * BUSY)
    async with httpx2.AsyncClient(
        base_url=url, params={"token": TOKEN}, timeout=120, limits=limits, trust_env=False
    ) as http:
        clients = [Client(http) for _ in range(SESSIONS)]
        began = time.perf_counter()
        for number, client in enumerate(clients):
            await client.open(url, by_websocket=number % 2)
        opening = time.perf_counter() - began
        idle, times, probes, errors, crossed = [*clients], [], [], [], 0
        end = time.monotonic() + SECONDS

        async def work():
            nonlocal crossed
            while time.monotonic() < end:
                client, began = idle.pop(0), time.perf_counter()
                try:
                    right = await asyncio.wait_for(client.is_right(), 60)
                    crossed += not right
                except Exception as error:
                    errors.append(repr(error))
                times.append(time.perf_counter() - began)
                idle.append(client)

        async def probe():
            while time.monotonic() < end:
                began = time.perf_counter()
                stats = (await http.get("/api/stats")).raise_for_status().json()
                probes.append(
                    (
                        time.perf_counter() - began,
                        stats["sessions"],
                        sum(s["busy"] for s in stats["live"]),
                    )
                )
                await asyncio.sleep(0.25)

        await asyncio.gather(probe(), *(work() for _ in range(BUSY)))
        family = [server, *server.children(recursive=True)]
        memory = [each.memory_full_info().pss / 2**20 for each in family]
        await asyncio.gather(*(client.socket.close() for client in clients if client.socket))

    quantiles = statistics.quantiles(times, n=20)
    waits, held, busy = zip(*probes, strict=True)
    print("| Measure | Figure |\n|---|---|")
    print(f"| Opening {SESSIONS} sessions, one after another | {opening:.1f} s |")
    print(
        f"| Sessions held, and busy by the server's count (median) | {min(held)}, {statistics.median(busy):.0f} |"
    )
    print(
        f"| Cells in {SECONDS} s, and the fewest of any session | {len(times):,}, {min(c.cells for c in clients)} |"
    )
    print(f"| Errors, and cells with wrong or crossed output | {len(errors)}, {crossed} |")
    print(
        f"| A cell, median and p95 | {quantiles[9] * 1000:.0f} ms, {quantiles[18] * 1000:.0f} ms |"
    )
    print(f"| `/api/stats` meanwhile, median | {statistics.median(waits) * 1000:.0f} ms |")
    print(
        f"| Memory (PSS) of the server, and with all sandboxes | {memory[0]:.0f} MB, {sum(memory):.0f} MB |"
    )
    print(*errors[:5], sep="\n")
    return not errors and not crossed and min(held) == SESSIONS


def main():
    describe_machine("uvicorn", "fastapi", "websockets")
    env = {**os.environ, "KPOOL_TOKEN": TOKEN}
    with (
        tempfile.TemporaryDirectory() as folder,
        serving("kernel_pool", "serve", "--port", "0", cwd=folder, env=env) as (process, url),
    ):
        return asyncio.run(load(url, psutil.Process(process.pid)))


if __name__ == "__main__":
    sys.exit(not main())
