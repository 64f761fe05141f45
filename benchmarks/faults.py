"""How soon a cell that goes wrong gives its result. Each figure is the worst of five."""

import logging
import sys
import time

import kernel_pool as kp
from report import SANDBOXES, describe_machine

LIMIT = 0.5
ALLOWED = 2  # seconds past the limit, or past the crash
FAULTS = {
    "Timeout, interrupt works": ("timeout", "while True: pass"),
    "Timeout, SIGINT ignored": (
        "timeout",
        "import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass",
    ),
    "Timeout in C code": ("timeout", "sum(range(10**15))"),
    "`os._exit(3)`": ("crashed", "import os; os._exit(3)"),
    "Segmentation fault": ("crashed", "import ctypes; ctypes.string_at(0)"),
}


def delay(session, status, code):
    assert session.run("1").ok
    began = time.perf_counter()
    assert session.run(code, timeout=LIMIT).status == status
    return time.perf_counter() - began - (LIMIT if status == "timeout" else 0)


if __name__ == "__main__":
    logging.getLogger("kernel_pool").setLevel(logging.ERROR)
    describe_machine("ipykernel")
    worst = {name: [] for name in FAULTS}
    for sandbox in SANDBOXES:
        with kp.Pool(kp.Policy(sandbox=sandbox), warm=0) as pool, pool.session() as session:
            for name, fault in FAULTS.items():
                worst[name].append(max(delay(session, *fault) for _ in range(5)))
    print(f"| Fault | {' | '.join(SANDBOXES)} |\n{'|---' * (len(SANDBOXES) + 1)}|")
    for name, delays in worst.items():
        print(f"| {name} | {' | '.join(f'{seconds:.2f} s' for seconds in delays)} |")
    sys.exit(0 if max(map(max, worst.values())) <= ALLOWED else 1)
