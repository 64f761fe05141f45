"""JupyterLab and the gateway's pages, in Chromium. SCREENSHOTS names a folder to save some in."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from front_ends import PLOT, TOKEN, install, jupyter
from support import PATIENCE, kpool, missing, notebook, tool_python, wait_for

pytestmark = pytest.mark.xdist_group("browser")

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
# With no graphics card, Chromium would emulate one.
LIGHT = ["--disable-gpu", "--disable-software-rasterizer", "--disable-smooth-scrolling"]
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--ServerApp.tornado_settings={'page_config_data': {'buildCheck': False}}",
    "--LabApp.expose_app_in_browser=True",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    "--ServerApp.jpserver_extensions=jupyterlab_jupytext=False",
]

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or missing("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, *LIGHT])


def new_page(browser):
    page = browser.new_page(viewport={"width": 1200, "height": 760})
    page.set_default_timeout(PATIENCE * 1000)
    return page


def look_at(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(500)
        page.screenshot(path=Path(folder, f"{name}.png"))


class Lab:
    def __init__(self, page, url, folder):
        self.page, self.folder = page, folder
        page.goto(f"{url}/lab?token={TOKEN}")
        page.wait_for_function("window.jupyterapp")
        page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def command(self, name, **arguments):
        """It does not wait, since some commands end only when a dialog or a cell does."""
        self.page.evaluate(
            "([name, given]) => void jupyterapp.commands.execute(name, given)", [name, arguments]
        )

    def open(self, name, kernel, *cells):
        self.page.evaluate(
            "jupyterapp.shell.currentWidget?.context && jupyterapp.shell.currentWidget.dispose()"
        )
        notebook(self.folder / f"{name}.ipynb", *cells, kernel=kernel)
        self.command("docmanager:open", path=f"{name}.ipynb")
        self.page.wait_for_function(
            "name => jupyterapp.shell.currentWidget?.context?.path == name", arg=f"{name}.ipynb"
        )
        self.cells = self.page.locator(
            f"#{self.page.evaluate('jupyterapp.shell.currentWidget.id')} .jp-CodeCell"
        )
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus == 'idle'"
        )

    def run(self, index):
        """Its output area."""
        self.cells.nth(index).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")
        return self.cells.nth(index).locator(".jp-OutputArea").first

    def complete(self, index, expected):
        """Press Tab at the end of a cell, until it has that text."""
        (editor := self.cells.nth(index).locator(".cm-content")).click()
        editor.press("End")

        def completed():
            """JupyterLab gives a kernel one second, which a first completion may not keep to."""
            editor.press("Tab")
            self.page.wait_for_timeout(300)
            return editor.inner_text() == expected

        wait_for(completed)

    def restart(self):
        """With the button, as a person does."""
        kernel = "jupyterapp.shell.currentWidget.sessionContext"
        self.page.evaluate("window.restarted = false")
        self.page.evaluate(
            f"{kernel}.statusChanged.connect((_, status) => window.restarted ||= status == 'restarting')"
        )
        self.page.locator("[data-command='notebook:restart-kernel']:visible").click()
        self.page.locator(".jp-Dialog .jp-mod-accept").click()
        self.page.wait_for_function("window.restarted")
        self.wait_until_idle()


@pytest.fixture(scope="module")
def lab(browser, kernelspecs, project, site):
    quiet = (
        project.parent
        / f"{project.name}-jupyter/JUPYTERLAB_SETTINGS_DIR/@jupyterlab/apputils-extension"
    )
    quiet.mkdir(parents=True)
    (quiet / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    with jupyter(project, "jupyterlab", *OFFLINE, env={"PYTHONPATH": str(site)}) as url:
        page = new_page(browser)
        yield Lab(page, url, project)
        page.close()


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("deno", "const a: number = 6; a * 7"),
        ("bash", "echo $((6 * 7))"),
        ("sql", "SELECT 6 * 7 AS a"),
    ],
)
def test_a_cell_runs(lab, language, code):
    lab.open(language, f"kpool-{language}", code)
    expect(lab.run(0)).to_contain_text("42")


def test_plots_widgets_a_crash_and_undo(lab):
    cells = [
        "import ipywidgets, matplotlib.pyplot as plt, numpy as np\nprices = np.random.default_rng(1).normal(size=300).cumsum()\n%checkpoint",
        "@ipywidgets.interact(days=(1, 60))\ndef smooth(days=20):\n"
        "    plt.figure(figsize=(7, 1.5)).gca().plot(np.convolve(prices, np.ones(days) / days, 'valid'))\n"
        "    plt.show(); print(f'a mean over {days} days')",
        "import ctypes; prices = None; ctypes.string_at(0)",
        "%undo\nprices.shape",
    ]
    lab.open("prices", "kpool-python", *cells)
    expect(lab.run(0)).to_contain_text("Checkpoint 1 is saved")
    widget = lab.run(1)
    expect(widget).to_contain_text("a mean over 20 days")
    before = widget.locator("img").get_attribute("src")
    widget.locator(".noUi-handle").press("ArrowRight")
    expect(widget).to_contain_text("a mean over 21 days")
    expect(widget).not_to_contain_text("over 20 days")
    assert widget.locator("img").get_attribute("src") != before
    expect(lab.run(2)).to_contain_text("KernelDied: the kernel died: it was killed by SIGSEGV")
    expect(lab.run(3)).to_contain_text("(300,)")
    look_at(lab.page, "jupyterlab")


def test_input_completion_findings_interrupt_and_restart(lab):
    picture = "import ipywidgets, io, PIL.Image; PIL.Image.new('RGB', (7, 5)).save(f := io.BytesIO(), 'png')\nipywidgets.Image(value=f.getvalue())"
    cells = [
        "smell = input('Who? ')",
        "print(smell, flush=True)\nimport time\nwhile True: time.sleep(0.05)",
        picture,
        "smell.upp",
    ]
    lab.open("asks", "kpool-hooked-python", *cells)
    asking = lab.run(0)
    asking.locator("input").fill("Ada")
    asking.locator("input").press("Enter")
    expect(asking).to_contain_text("warning: line 1: <b>it smells</b> [nose]")
    expect(endless := lab.run(1)).to_contain_text("Ada")
    lab.page.locator("[data-command='notebook:interrupt-kernel']:visible").click()
    expect(endless).to_contain_text("KeyboardInterrupt")
    expect(lab.run(2).locator("img")).to_have_js_property("naturalWidth", 7)
    lab.complete(3, "smell.upper")
    look_at(lab.page, "findings")
    lab.restart()
    expect(lab.run(3)).to_contain_text("NameError")


@pytest.fixture
def polars(lab):
    """The name of a kernel that has it."""
    install("-l", "python", "--name", "polars", "--python", tool_python("libraries"))
    lab.page.evaluate("jupyterapp.serviceManager.kernelspecs.refreshSpecs()")
    return "kpool-polars-python"


LOAD_SALES = """import polars as pl
sales = pl.DataFrame({"drink": ["tea", "latte", "mocha"] * 28, "cups": range(84)})"""


def test_undo_and_rewind_with_polars(lab, polars):
    cells = [
        f"%rewind on\n{LOAD_SALES}",
        'sales = sales.with_columns(pl.col("cups") * 2)  # however often it is run\nsales["cups"].sum()',
        'by_drink = sales.lazy().group_by("drink").sum().collect()',
        'sales = sales.filter(drink="tea")  # a mistake\nsales.write_csv("sales.csv")',
        "%undo",
        "sales.height, by_drink.height",
    ]
    lab.open("sales", polars, *cells)
    lab.command("notebook:run-all-cells")
    outputs = [lab.cells.nth(index).locator(".jp-OutputArea").first for index in range(6)]
    expect(outputs[5]).to_contain_text("(84, 3)")
    expect(outputs[4]).to_contain_text('Undid [4] sales = sales.filter(drink="tea")')
    expect(outputs[4]).to_contain_text("are left as they are: sales.csv")
    expect(lab.run(1)).to_contain_text(re.compile(r"out of date:\s+\[3\] by_drink.*6972", re.S))
    look_at(lab.page, "undo")
    expect(lab.run(5)).to_contain_text("name 'by_drink' is not defined")
    lab.run(1)
    lab.run(2)
    expect(lab.run(5)).to_contain_text("(84, 3)")


def test_a_crash_and_the_restart_button_with_polars(lab, polars):
    cells = [
        f'{LOAD_SALES}\nsales.lazy().group_by("drink").sum().collect()\n%checkpoint loaded',
        "sales = sales.head(9)",
        "import ctypes; ctypes.string_at(0)",
        '%undo\nsales.lazy().group_by("drink").len().collect()["len"].sum() * 111',
        "%checkpoints",
        "sales.height",
        '%undo loaded\nsales.lazy().group_by("drink").len().collect()["len"].sum() * 111',
        "%rewi",
    ]
    lab.open("crash", polars, *cells)
    expect(lab.run(0)).to_contain_text("Checkpoint loaded is saved")
    lab.run(1)
    expect(lab.run(2)).to_contain_text("%undo goes back to before this cell")
    expect(lab.run(3)).to_contain_text("999")
    expect(lab.run(4)).to_contain_text(re.compile(r"%undo loaded +after \[1\] import polars.* MB"))
    lab.restart()
    expect(lab.run(5)).to_contain_text("NameError")
    expect(lab.run(6)).to_contain_text("9324")
    lab.complete(7, "%rewind")


def test_the_debugger_stops_at_a_breakpoint(lab):
    lab.open("debugged", "kpool-ipykernel", "answer = 6 * 7\nprint(answer + 1)")
    lab.page.locator(".jp-DebuggerBugButton:visible").click()
    expect(lab.page.locator(".jp-DebuggerBugButton:visible")).to_have_attribute(
        "aria-pressed", "true"
    )
    expect(lab.page.locator(".jp-DebuggerVariables-body:visible")).to_contain_text(
        "special variables"
    )
    line = lab.cells.first.locator(".cm-line").nth(1).bounding_box()
    gutter = lab.cells.first.locator("div.cm-breakpoint-gutter").bounding_box()
    lab.page.mouse.click(gutter["x"] + gutter["width"] / 2, line["y"] + line["height"] / 2)
    expect(lab.page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    output = lab.run(0)
    expect(lab.page.locator(".jp-DebuggerVariables-body:visible")).to_contain_text(
        re.compile(r"answer.*42")
    )
    expect(lab.page.locator(".jp-DebuggerCallstackFrame")).to_have_count(1)
    expect(output).to_be_empty()
    look_at(lab.page, "debugger")
    lab.command("debugger:continue")
    expect(output).to_contain_text("43")


def test_the_status_page_shows_the_tree_and_stops_a_session(browser, server):
    markup = "<img src=x onerror=document.title=1>"
    server.execute(PLOT, session="model")
    server.execute(f"print({markup!r}); 1 / 0", session="model")
    for parent, name in (("model", "try-a"), ("try-a", markup), ("model", "try-b")):
        server.call("POST", f"/api/sessions/{parent}/fork", {"name": name})
    endless = "import time\nwhile True: time.sleep(0.05)"
    handle = server.call("POST", "/api/cells", {"code": endless, "session": "try-b"})["id"]
    page, problems = new_page(browser), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(f"{server.url}/?token={TOKEN}")
    names = page.locator("td.name")
    expect(names).to_have_text(["model", "├─ try-a", f"│  └─ {markup}", "└─ try-b"])
    expect(page.locator("article").first).to_contain_text(f"{markup}\n")
    expect(page.locator("article img")).not_to_have_js_property("naturalWidth", 0)
    look_at(page, "status")
    busy = page.locator("tr", has_text="try-b")
    busy.get_by_role("button", name="Interrupt").click()
    assert server.call("GET", f"/api/cells/{handle}?wait=60")["result"]["status"] == "interrupted"
    for left in (3, 2, 1, 0):
        page.get_by_role("button", name="Stop").last.click()
        expect(names).to_have_count(left)
    wait_for(lambda: not server.call("GET", "/api/sessions"))
    page.get_by_role("link", name="API").click()
    expect(page.locator("h3", has_text="POST /api/execute")).to_be_visible()
    look_at(page, "reference")
    assert (page.title(), problems) == ("kpool API", [])
    page.close()


def test_the_dashboard_of_a_review(browser, tmp_path):
    markup = "<img src=x onerror=\"document.title='ran'\">"
    key = "ghp_" + "aB3" * 12
    (tmp_path / f"{markup}.py").write_text(f"import os\neval({markup!r} + '{key}')\n")
    (tmp_path / "a.py").write_text("def f(x):\n" + "    x and print(x)\n" * 11)
    flags = "--no-types", "--format", "html", "-o", "r.html"
    assert kpool("review", ".", *flags, cwd=tmp_path).returncode == 1
    page, problems, requests = new_page(browser), [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", requests.append)
    page.goto((tmp_path / "r.html").as_uri())
    expect(page.locator(".verdict")).to_contain_text("Failed")
    expect(page.locator("summary").first).to_contain_text(markup)
    chart = page.locator("figure", has_text="Findings by kind")
    widths = [bar.bounding_box()["width"] for bar in chart.locator("rect").all()]
    assert widths[0] == pytest.approx(
        2 * widths[-1], rel=0.02
    )  # two of security, and one of others
    look_at(page, "review")
    rows = page.locator("details tr:visible")
    expect(rows).to_have_count(6)
    page.get_by_label("3 info").click()
    expect(rows).to_have_count(3)
    assert (problems, len(requests), key in page.content()) == ([], 1, False)
    assert page.title().startswith("Review of")
    page.close()
