"""Our single-threaded kernel against the unmodified ipykernel, message for message.

To try another version, set DIFFERENTIAL_PYTHON to an interpreter that has it.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

import kernel_pool as kp
from kernel_pool.kernels.family import Preload
from kernel_pool.kernels.languages import PYTHON
from kernel_pool.kernels.launcher import Launcher
from support import PATIENCE, tool_python


@dataclass
class Step:
    code: str = ""
    shows: str = ""
    """Must be in what the step gives, so that two kernels cannot agree on nothing."""
    late: str = ""
    """Text to wait for after the reply: ipykernel sends some from other threads."""
    answers: list = field(default_factory=list)
    interrupt_on: str = ""
    msg_type: str = "execute_request"
    content: object = None


def to_last_widget(data):
    def content(messages):
        opened = [m for m in messages if m["msg_type"] == "comm_open"]
        return {"comm_id": opened[-1]["content"]["comm_id"], "data": data}

    return content


SCENARIOS = {
    "results and history": [
        Step("x = 20\nprint('out'); import sys; print('err', file=sys.stderr)\nx + 1", "21"),
        Step("_ * 2, Out[1], In[1][:6]", "(42, 21, 'x = 20')"),
        Step("x;"),
        Step("x ;  # hidden\n\n# still"),
        Step("x; x + 1  # shown;", "21"),
        Step("%history -n 1-2", "_ * 2"),
        Step("sorted(name for name in globals() if not name.startswith('_i'))", "get_ipython"),
        Step("get_ipython().__class__.__name__, 'IPKernelApp' in get_ipython().config", "ZMQ"),
        Step("sys.stdout.isatty(), sys.stdout.encoding, '' in sys.path, __name__", "UTF-8"),
        Step("import decimal; decimal.getcontext().prec = 3"),
        Step("decimal.Decimal(1) / 3", "'0.333'"),
    ],
    "errors": [
        Step("def f():\n    return 1 / 0\n\nf()", "ZeroDivisionError"),
        Step("x = = 1", "SyntaxError"),
        Step("%nonsense", "UsageError"),
        Step("import sys; sys.exit(3)", "SystemExit"),
        Step("import warnings; warnings.warn('careful')", "UserWarning"),
        Step("import logging; logging.warning('logged')", "WARNING:root:logged"),
        Step("class A:\n    def __repr__(self): raise KeyError(1)\nA()", "KeyError"),
    ],
    "magics and the shell": [
        Step("!echo one; echo two >&2; exit 3", "two"),
        Step("lines = !printf 'a\\nb'\nlines, _exit_code", "['a', 'b']"),
        Step("%%bash\necho from bash", "from bash"),
        Step("%%capture kept\nprint('hidden')"),
        Step("kept.stdout", "hidden"),
        Step("%%writefile local_module.py\nvalue = 7", "Writing"),
        Step("%run local_module.py\nimport local_module\nvalue + local_module.value", "14"),
        Step("%env COLOUR=red\n!echo $COLOUR", "red"),
        Step("%precision 2\n3.14159", "3.14"),
        Step("%%html\n<b>bold</b>", "text/html"),
        Step("%store value\ndel value\n%store -r value\nvalue", "7"),
        Step("len?", "number of items"),
        Step("%load_ext autoreload\n%autoreload 2\n%who int", "value"),
    ],
    "plots": [
        Step("import matplotlib.pyplot as plt\nplt.plot([1, 3, 2]);", "image/png"),
        Step("%matplotlib inline\nplt.bar([1], [2]); print('a'); plt.show(); print('b')", "png"),
        Step("%config InlineBackend.figure_formats = ['retina']\nplt.plot([1]);", "height"),
        Step("%matplotlib agg\nplt.plot([1]); plt.get_backend()", "agg"),
    ],
    "display updates": [
        Step("from IPython.display import *\nh = display('a', display_id='x'); h.update(1)", "upd"),
        Step("print(1); clear_output(wait=True); update_display(2, display_id='x')", "clear"),
        Step(
            "display(JSON({'a': [1, None]}), Markdown('*a*'), Image(b'GIF89a', format='gif'))",
            "gif",
        ),
    ],
    "widgets": [
        Step("import ipywidgets as w\ns = w.IntSlider(3)\ns", "widget-view"),
        Step("s.observe(lambda change: print('moved to', change.new), 'value')"),
        Step(
            msg_type="comm_msg",
            content=to_last_widget({"method": "update", "state": {"value": 9}}),
            shows="moved to 9",
        ),
        Step("w.Image(value=b'\\x00\\xff binary')", "00ff"),
        Step("out = w.Output()\nwith out:\n    print('inside')\nprint('outside')", "inside"),
        Step(msg_type="comm_info_request", content={"target_name": "none"}, shows="comms"),
    ],
    "input": [
        Step("input('name? ') + input()", "Adé!", answers=["Adé", "!"]),
        Step("import getpass; len(getpass.getpass())", '"password": true', answers=["abc"]),
        Step("input()", "EOFError", answers=["\x04"]),
        Step("input()", "StdinNotImplementedError", content={"allow_stdin": False}),
    ],
    "debug": [
        Step("def f(secret):\n    raise ValueError\nf(6)", "ValueError"),
        Step("%debug", "42", answers=["p secret * 7", "up", "quit"]),
        Step(
            "def g(n):\n    import pdb; pdb.set_trace()\n    return n\ng(5)",
            "55",
            answers=["p n * 11", "c"],
        ),
    ],
    "await": [
        Step("import asyncio\nawait asyncio.sleep(0.01, 'slept')", "slept"),
        Step("async def f(): raise OSError('late')\nawait f()", "OSError"),
        Step("asyncio.get_running_loop().is_running()", "True"),
    ],
    "background tasks": [
        Step(
            "import asyncio\ngo = asyncio.Event()\n"
            "async def work():\n    await go.wait()\n    await asyncio.sleep(0.05)\n"
            "    print('between cells')\n    return 5\ntask = asyncio.create_task(work())"
        ),
        Step("go.set()", late="between cells"),
        Step("task.result()", "5"),
    ],
    "interrupts": [
        Step("import asyncio, time\nx = 1"),
        # In short sleeps. Python does not act on a signal that comes just before a sleep begins
        # until that ends, nor ipykernel 7 until its loop next wakes. And with no flush, so that the
        # text comes from a timer, when the cell is past the kernel's own code.
        Step("print('go')\nwhile True: time.sleep(0.05)", "KeyboardInterrupt", interrupt_on="go"),
        Step("print('go')\nwhile True: await asyncio.sleep(0.05)", "Cancelled", interrupt_on="go"),
        Step("input('go')", "KeyboardInterrupt", interrupt_on="go"),
        Step("x", "1"),
    ],
    "threads": [
        Step(
            "import threading\nt = threading.Thread(target=print, args=['a thread'])\n"
            "t.start(); t.join()",
            "a thread",
        ),
        Step(
            "go = threading.Event()\n"
            "t = threading.Thread(target=lambda: (go.wait(), print('outlived'))); t.start()"
        ),
        Step("go.set(); t.join()", late="outlived"),
    ],
    "multiprocessing": [
        Step(
            "import multiprocessing\nfork = multiprocessing.get_context('fork')\n"
            "def child():\n    print('a child', flush=True)\n"
            "p = fork.Process(target=child); p.start(); p.join()",
            late="a child\\n",
        ),
        Step(
            "def square(n): return n * n\nwith fork.Pool(2) as p: r = p.map(square, [2, 3])\nr", "9"
        ),
    ],
    "C code": [
        Step(
            "import ctypes, os\nc = ctypes.CDLL(None)\nc.puts(b'C'); c.fflush(None);", late="C\\n"
        ),
        Step("os.write(2, b'descriptor');", late="descriptor"),
        Step("os.system('echo system');", late="system\\n"),
    ],
    "other requests": [
        Step("%config Completer.use_jedi = False\nalphabet = 'abc'"),
        Step(msg_type="complete_request", content={"code": "alphab", "cursor_pos": 6}, shows="bet"),
        Step(
            msg_type="inspect_request", content={"code": "alphabet", "cursor_pos": 2}, shows="abc"
        ),
        Step(msg_type="is_complete_request", content={"code": "if x:"}, shows="incomplete"),
        Step("1", "ABC", content={"silent": True, "user_expressions": {"a": "alphabet.upper()"}}),
    ],
}
# A stock kernel takes a second to start, so these scenarios share one. The others each get their
# own: they wait for text from another thread, where an earlier cell's flush timer could cut in.
SITTINGS = [
    ["results and history", "errors", "input", "debug", "await"],
    ["magics and the shell", "other requests"],
    ["plots", "display updates", "widgets"],
]
SITTINGS += [[name] for name in SCENARIOS if not any(name in each for each in SITTINGS)]


class Stock:
    async def start(self, python, folder):
        # Not TCP, where another test could take a port between its choice and its use.
        self.manager = AsyncKernelManager(transport="ipc", ip=str(folder / "k"))
        argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv)
        env = {
            "HOME": str(folder),
            **{n: os.environ[n] for n in ("PATH", "SHELL") if n in os.environ},
        }
        await self.manager.start_kernel(
            cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        await self.client.wait_for_ready()
        self.messages = asyncio.Queue()
        self.readers = [asyncio.create_task(self.read(c)) for c in ("iopub", "shell", "stdin")]

    async def read(self, channel):
        while True:
            message = await getattr(self.client, f"{channel}_channel").get_msg()
            self.messages.put_nowait({**message, "channel": channel})

    def send(self, msg_type, content, channel="shell"):
        message = self.client.session.msg(msg_type, content)
        getattr(self.client, f"{channel}_channel").send(message)
        return message["msg_id"]

    async def interrupt(self):
        await self.manager.interrupt_kernel()

    async def stop(self):
        for reader in self.readers:
            reader.cancel()
        await asyncio.wait(self.readers)
        self.client.stop_channels()
        await self.manager.shutdown_kernel(now=True)


class Ours:
    def __init__(self):
        self.launcher = Launcher()

    async def start(self, python, folder):
        policy = kp.Policy(sandbox="bubblewrap", python=python)
        self.kernel = await self.launcher.start(PYTHON, policy, Preload())
        assert self.kernel.forked_python
        self.messages = asyncio.Queue()
        self.kernel.overheard_by(
            lambda _, event: isinstance(event, dict) and self.messages.put_nowait(event)
        )

    def send(self, msg_type, content, channel="shell"):
        return self.kernel.send(msg_type, content, channel=channel)

    async def interrupt(self):
        self.kernel.interrupt()

    async def stop(self):
        await self.kernel.close()


@pytest.fixture(scope="module")
def play_ours():
    """On one loop, so that the sittings share a template."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        ours = Ours()
        yield lambda *given: runner.run(play(ours, *given))
        runner.run(ours.launcher.close())


async def play(kernel, python, folder, steps):
    """What each step caused, whenever it came."""
    await kernel.start(python, folder)
    seen, requests = [], []
    try:
        async with asyncio.timeout(PATIENCE):
            for step in steps:
                content = step.content(seen) if callable(step.content) else step.content or {}
                if step.msg_type == "execute_request":
                    content = {
                        "code": step.code,
                        "allow_stdin": True,
                        "stop_on_error": False,
                        **content,
                    }
                requests.append(kernel.send(step.msg_type, content))
                await finish(kernel, step, requests[-1], seen)
    finally:
        await kernel.stop()
    return [
        normalise([m for m in seen if m["parent_header"].get("msg_id") == request], step)
        for request, step in zip(requests, steps, strict=True)
    ]


async def finish(kernel, step, request, seen):
    answers, text = list(step.answers), ""
    idle, replied = False, not step.msg_type.endswith("_request")
    interrupt_on = step.interrupt_on
    while not (idle and replied and step.late in json.dumps(text)):
        message = await kernel.messages.get()
        seen.append(message)
        content = message["content"]
        text += content.get("text", "") + content.get("prompt", "")
        if message["parent_header"].get("msg_id") == request:
            idle |= content.get("execution_state") == "idle"
            replied |= message["channel"] == "shell"
        if interrupt_on and interrupt_on in text:
            interrupt_on = ""
            await kernel.interrupt()
        elif message["channel"] == "stdin":
            kernel.send("input_reply", {"value": answers.pop(0)}, "stdin")


def normalise(messages, step):
    """Each channel in order. How text is cut into messages is a matter of timing."""
    channels = {"iopub": [], "shell": [], "stdin": []}
    run = {}
    for message in messages:
        content, entries = dict(message["content"]), channels[message["channel"]]
        if message["msg_type"] == "stream":
            if not run:
                entries.append(["streams", run])
            run[content["name"]] = run.get(content["name"], "") + content["text"]
        elif content.get("execution_state") != "idle":  # late text comes after it
            run = {} if entries is channels["iopub"] else run
            content.pop("engine_info", None)
            if "traceback" in content and (step.interrupt_on or "input(" in step.code):
                del content["traceback"]  # it shows where in the kernel the exception began
            if step.interrupt_on:
                content.pop("evalue", None)  # so does this
            buffers = [bytes(buffer).hex() for buffer in message["buffers"]]
            entries.append([message["msg_type"], content, buffers])
    text = json.dumps(channels, sort_keys=True, indent=1, ensure_ascii=False)
    text = re.sub(r"[\w/]*/ipykernel_\d+/", "CELLS/", text)
    return re.sub(r"\b0x[0-9a-f]+\b|[0-9a-f]{32}|[0-9a-f-]+_\d+_\d+|[0-9a-f]{16}_\d+", "ID", text)


@pytest.mark.parametrize("scenarios", SITTINGS, ids=", ".join)
@pytest.mark.parametrize("version", ["6.29", "7"])
@pytest.mark.xdist_group("differential")
def test_same_messages_as_unmodified_ipykernel(version, scenarios, tmp_path, play_ours):
    python = (
        tool_python("venv")
        if version == "6.29"
        else os.environ.get("DIFFERENTIAL_PYTHON", sys.executable)
    )
    steps = [step for name in scenarios for step in SCENARIOS[name]]
    expected = asyncio.run(play(Stock(), python, tmp_path, steps))
    found = play_ours(python, tmp_path, steps)
    for step, ours, stock in zip(steps, found, expected, strict=True):
        assert ours.splitlines() == stock.splitlines(), step.code
        assert step.shows in re.sub(r'"code": .*', "", ours), step.code


def test_the_environments_hold_the_versions_that_are_claimed():
    code = "import ipykernel; ipykernel.__version__"
    assert kp.execute(code, policy=kp.Policy(python=tool_python("venv"))).value.startswith("6.29")
    assert kp.execute(code).value.startswith("7.")
