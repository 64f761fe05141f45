"""Interrupts by message, and by the signals that the release's kernelspecs ask for."""

import contextlib
import json
import signal

import psutil
import pytest

from front_ends import Front, install
from kernel_pool.jupyter import specs
from support import descendants

pytestmark = pytest.mark.usefixtures("kernelspecs")

# To make some state, to run until interrupted, and to show the state.
CELLS = {
    "python": ("x = 41", "import time; print('go', flush=True); time.sleep(600)", "print(x + 1)"),
    "bash": ("x=41", "echo go; sleep 600", "echo $((x + 1))"),
    "deno": ("let x = 41", "console.log('go'); while (true) {}", "console.log(x + 1)"),
}
CELLS["ipykernel"] = CELLS["python"]


def spec_file(name):
    return specs.folder(None) / name / "kernel.json"


@pytest.mark.parametrize("flags", [[], ["--standalone"]], ids=["provisioner", "argv"])
@pytest.mark.parametrize("mode", ["message", "signal"])
def test_both_modes_keep_the_state(project, flags, mode):
    install("-l", "bash", "--name", "modes", *flags)
    spec = json.loads((path := spec_file("kpool-modes-bash")).read_text())
    assert spec["interrupt_mode"] == "message"
    path.write_text(json.dumps(spec | {"interrupt_mode": mode}))
    make, endless, show = CELLS["bash"]
    with Front("kpool-modes-bash", project) as front:
        front.run(make)
        cell = front.begin(endless)
        front.manager.interrupt_kernel()
        assert front.collect(cell).reply["status"] == "error"
        assert front.run(show).stream() == "42\n"


@pytest.mark.parametrize(
    ("language", "sandbox"), [*((each, "bubblewrap") for each in CELLS), ("deno", "process")]
)
def test_a_signal_to_every_descendant_keeps_the_state(project, language, sandbox):
    install("-l", language, "--name", "all", "--standalone", "--sandbox", sandbox)
    make, endless, show = CELLS[language]
    with Front(f"kpool-all-{language}", project) as front:

        def signal_all():
            pid = front.manager.provisioner.pid
            for process in (*descendants(pid), psutil.Process(pid)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGINT)

        front.run(make)
        cell = front.begin(endless)
        signal_all()
        assert front.collect(cell).reply["status"] == "error"
        signal_all()  # while it is idle, though a late one may stop the next cell
        front.run(show)
        assert front.run(show).stream() == "42\n"
