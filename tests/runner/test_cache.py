import os
import shutil
import socket
import subprocess
import sys

import nbformat
import pytest

from kernel_pool.runner.cache import keys
from kernel_pool.sandboxes import tracing
from support import ALL_SANDBOXES, available, cell, kpool, notebook, printed, run_json, saved


class Project:
    def __init__(self, folder, *flags):
        self.folder, self.flags = folder / "project", ["--cache-dir", folder / "cache", *flags]

    def add(self, name, *cells, **metadata):
        return notebook(self.folder / f"{name}.ipynb", *cells, **metadata)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def ran(self, *flags, **options):
        """The notebooks that the cache did not spare."""
        _, self.reports = run_json(".", *self.flags, *flags, cwd=self.folder, **options)
        return {name for name, report in self.reports.items() if report["status"] != "cached"}


@pytest.fixture(scope="module")
def our_packages():
    return {}


@pytest.fixture(autouse=True)
def our_packages_are_read_once(monkeypatch, our_packages):
    """No test changes them, and looking at each of their files is a third of a short run."""
    read = keys.site_lines

    def site_lines(site, *rest):
        if not site.is_relative_to(sys.prefix):
            return read(site, *rest)
        if site not in our_packages:
            our_packages[site] = [*read(site, *rest)]
        return our_packages[site]

    monkeypatch.setattr(keys, "site_lines", site_lines)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("sandbox", ALL_SANDBOXES)
@pytest.mark.quick
def test_a_notebook_runs_again_when_what_it_used_changes(tmp_path, sandbox):
    project = Project(tmp_path, "--sandbox", available(sandbox))
    files = {
        "helper.py": "x = 1",
        "cat.csv": "a",
        "duck.csv": "a\n1",
        "folder/a": "",
        "deno.txt": "a",
    }
    project.write(files)
    project.add("helper", "import helper")
    project.add("cat", "cat cat.csv", kernel="bash")
    project.add("duck", "FROM 'duck.csv'", kernel="sql")
    project.add("deno", "Deno.readTextFileSync('deno.txt')", kernel="deno")
    project.add("lists", "import os; os.listdir('folder')")
    project.add("alone", "import csv, importlib.metadata as m; m.entry_points()")
    users = {"helper", "cat", "duck", "deno", "lists"}
    for name in {"duck", "deno", "lists"} if sandbox == "docker" else ():  # a container for each
        (project.folder / f"{name}.ipynb").unlink()
        users.remove(name)
    assert project.ran() == {*users, "alone"}
    assert project.ran() == set(), project.reports
    project.write(
        {
            **{name: f"{text[:-1]}2" for name, text in files.items() if text},
            "folder/b": "",
            "new": "",
        }
    )
    assert project.ran() == users


def test_less_plain_ways_to_depend_on_a_file(project):
    project.write(
        {
            "size": "a",
            "one": "",
            "two": "",
            "tool": "#!/bin/sh\n",
            "deep/x": "a",
            "real/x": "",
            "other/x": "",
        }
    )
    project.write({"script": "#!./tool\n"})
    for name in ("tool", "script"):
        (project.folder / name).chmod(0o755)
    os.symlink("one", project.folder / "link")
    os.symlink("real", project.folder / "way")
    users = {
        "absent": "import os; os.path.exists('later/on')",
        "optional": "try: import extra\nexcept ImportError: pass",
        "size": "import os; os.path.getsize('size')",
        "link": "open('link')",
        "way": "open('way/x')",
        "shebang": "import subprocess; subprocess.run('./script')",
        "by descriptor": "import os; os.open('x', 0, dir_fd=os.open('deep', 0))",
        "by proc": "open('/proc/self/cwd/deep/x')",
        "at exit": "import atexit; atexit.register(open, 'size')",
        "runs": "%run part.ipynb",
        "globs": "import glob; glob.glob('*.csv')",
        "shadowed": "import numpy",
        "shadowed too": "import numpy, math",
    }
    for name, code in {**users, "part": "1", "alone": "import csv"}.items():
        project.add(name, code)
    project.ran()
    assert project.ran() == set(), project.reports
    project.write(
        {
            "later/on": "",
            "extra.py": "",
            "size": "ab",
            "tool": "#!/bin/sh\n:",
            "deep/x": "b",
            "numpy.py": "",
        }
    )
    for link, target in (("link", "two"), ("way", "other")):
        (project.folder / link).unlink()
        os.symlink(target, project.folder / link)
    project.add("part", "2")
    assert project.ran() == {*users, "part"}


def test_the_files_that_it_wrote_must_still_be_there(project):
    writers = {
        "plain": "open('plain.txt', 'w').write('a')",
        "folder": "import os; os.makedirs('out', exist_ok=True); open('out/a', 'w'); open('out/a')",
        "picture": "import PIL.Image; PIL.Image.new('L', (1, 1)).save('a.png')",
        "renamed": "import os, tempfile; fd, name = tempfile.mkstemp(dir='.'); os.replace(name, 'whole')",
        "log": "open('log', 'a').write('a')",
    }
    not_the_same_twice = {
        "counter": "n = int(open('n').read()); open('n', 'w').write(str(n + 1))",
        "once": "import os; os.mkdir('once')",
        "new picture": "import os, PIL.Image; assert not os.path.exists('b.png')\n"
        "PIL.Image.new('L', (1, 1)).save('b.png')",
        "consumes": "import os; os.remove('input')",
    }
    project.write({"n": "0", "input": ""})
    for name, code in (writers | not_the_same_twice).items():
        project.add(name, code)
    project.ran()
    assert "n changed after the notebook had looked" in project.reports["counter"]["notes"][0]
    assert project.ran() == set(not_the_same_twice), project.reports
    (project.folder / "log").chmod(0o444)
    for name in ("out/a", "a.png", "whole"):
        (project.folder / name).unlink()
    project.write({"plain.txt": "b"})
    assert project.ran() == {*writers, *not_the_same_twice}


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_notebook_runs_again_when_another_rewrites_its_input(project, jobs):
    project.write({"data": "1"})
    project.add("b", "assert open('data').read() == '1'")
    project.ran()
    project.add("a", "open('data', 'w').write('2')")
    assert project.ran("-j", jobs) == {"a", "b"} and project.reports["b"]["status"] == "failed"


def test_the_call_is_part_of_the_key(project):
    path = project.add("a", cell("n = 1", "parameters"), "!true")
    changes = [
        "-p n 2",
        "--strict",
        "--memory 999",
        "--env OMP_NUM_THREADS=3",
        "--read-only",
        "--secret WORD",
    ]
    for flags in ("", *changes):
        assert project.ran(*flags.split(), env={"WORD": "first"}) == {"a"}, flags
    assert project.ran("--secret", "WORD", env={"WORD": "second"}) == {"a"}
    edited = saved(path)
    edited.cells.insert(0, nbformat.v4.new_markdown_cell("Only words"))
    nbformat.write(edited, path)
    assert project.ran("-p", "n", "2", "-j", "7") == set()
    assert [each["cell"] for each in project.reports["a"]["cells"]] == [2, 0, 3]


def test_the_environment_is_part_of_the_key(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "base.pth").write_text(os.path.dirname(os.path.dirname(nbformat.__file__)))
    (site / "lib-1.dist-info").mkdir()
    (site / "lib.py").write_text("x = 1")
    (site / "lib-1.dist-info/RECORD").write_text("lib.py,sha256=first,5\n")
    project.add("a", "import lib")
    project.flags += ["--python", tmp_path / "env"]
    assert [project.ran(), project.ran()] == [{"a"}, set()]
    for name, text in (
        ("lib.py", "x = 2"),
        ("lib-1.dist-info/RECORD", "lib.py,sha256=next,5\n"),
        ("loose.py", ""),
    ):
        (site / name).write_text(text)
        assert project.ran() == {"a"}, name


def test_what_a_template_would_have_read_counts_too(project):
    project.write({"src/mine.py": "", "rc": "lines.linewidth: 1"})
    for name in "ab":
        project.add(name, "import matplotlib")
    project.flags += ["--env", f"PYTHONPATH={project.folder}/src"]
    project.ran()
    project.write({"src/cycler.py": "1 / 0"})
    assert project.ran() == {"a", "b"}
    (project.folder / "src/cycler.py").unlink()
    project.flags += ["--env", f"MATPLOTLIBRC={project.folder}/rc"]
    project.ran()
    project.write({"rc": "lines.linewidth: 2"})
    assert project.ran() == {"a", "b"}


def test_it_survives_a_fresh_checkout_and_gives_back_the_outputs(project, tmp_path, monkeypatch):
    monkeypatch.undo()  # the digest of our packages must not depend on the checkout either
    project.write({"helper.py": "word = 'hello'"})
    project.add(
        "docs/a", "import sys; sys.path.append('..'); import helper; print(helper.word)", "!exit 1"
    )
    project.add("rooted", f"open('{project.folder}/helper.py')")
    project.write({"paths.py": f"open('{project.folder}/helper.py')"})
    project.add("by helper", "import paths")
    project.ran()
    other = Project(tmp_path / "runner")
    shutil.copytree(project.folder, other.folder, copy_function=shutil.copyfile)
    shutil.copytree(tmp_path / "cache", tmp_path / "runner/cache", copy_function=shutil.copyfile)
    shutil.rmtree(project.folder)
    assert other.ran("-o", "out") == {"rooted", "by helper"}
    assert printed(other.folder / "out/docs/a.ipynb") == "hello\n"
    assert other.reports["docs/a"]["warnings"][0]["kind"] == "command-failed"
    for damaged in (tmp_path / "runner/cache").glob("*/*.outputs.json"):
        damaged.write_text("{}")
    assert other.ran("-o", "out") == {"rooted", "by helper", "docs/a"}


def test_when_unsure_it_runs(project, tmp_path):
    project.add("fails", "1 / 0")
    project.add("socket", "import socket; socket.socket(socket.AF_UNIX).connect('s')")
    project.add("unwatchable", "import ctypes, os; ctypes.CDLL(None).prctl(4, 0); os.stat('.')")
    project.add("plain", "1")
    with socket.socket(socket.AF_UNIX) as listener, pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        listener.bind("s")
        listener.listen()
        project.ran()
        assert project.ran() == {"fails", "socket", "unwatchable"}
    for name in ("fails", "socket", "unwatchable"):
        (project.folder / f"{name}.ipynb").unlink()
    for flags in (["--network"], ["--allow-host", "127.0.0.1:9"]):
        assert project.ran(*flags) == project.ran(*flags) == {"plain"}
        assert project.reports["plain"]["notes"] == [
            "it is never cached, as it can reach the network"
        ]
    for record in (tmp_path / "cache").rglob("*.json"):
        record.write_text("[[[")
    assert project.ran() == {"plain"}


def test_watching_alters_no_call(project):
    ticking = (
        "import os, signal\n"
        "signal.signal(signal.SIGALRM, lambda *_: None)\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)\n"
        "print(sum(not os.path.exists('n.ipynb') for _ in range(5000)))\n"
        "signal.setitimer(signal.ITIMER_REAL, 0);"
    )
    jobs = "for i in $(seq 500); do sleep 0.001 & [ -e n.ipynb ] || echo missing; done | wc -l"
    project.add("n", ticking, f"%%sh\n{jobs}")
    assert [project.ran("-o", "../out"), project.ran()] == [{"n"}, set()]
    assert printed(project.folder.parent / "out/n.ipynb").split() == ["0", "0"]


def test_what_it_learned_of_a_file_s_status_counts(project):
    project.write(dict.fromkeys(["key", "shared", "old", "new", "linked", "tagged", "box/a"], ""))
    folder = project.folder
    (folder / "key").chmod(0o600)
    users = {
        "mode": "import os; assert os.stat('key').st_mode & 0o777 == 0o600",
        "by descriptor": "import os; os.fstat(os.open('key', 0))[0]",
        "by a child": "!stat -c %a shared",
        "of a folder": "!stat -c %a box",
        "newest": "import os; max(['old', 'new'], key=os.path.getmtime)",
        "time": "import pathlib; pathlib.Path('old').stat().st_mtime_ns",
        "links": "import os; os.stat('linked').st_nlink",
        "tags": "import os; os.listxattr('tagged')",
    }
    others = {
        "content": "import os; os.path.isfile('old'), open('old').read(), open('linked').read()",
        "own time": "import os; open('made', 'w').close(); os.path.getmtime('made')",
    }
    for name, code in (users | others).items():
        project.add(name, code)
    project.ran()
    assert project.ran() == set(), project.reports
    (folder / "key").chmod(0o644)
    (folder / "shared").chmod((folder / "shared").stat().st_mode ^ 0o020)
    (folder / "box").chmod(0o711)
    for name in ("old", "made"):
        os.utime(folder / name, (1, 1))
    os.link(folder / "linked", folder / "twin")
    os.setxattr(folder / "tagged", "user.colour", b"red")
    assert project.ran() == set(users) and project.reports["mode"]["status"] == "failed"


def test_a_checkout_under_another_usual_umask_keeps_its_passes(tmp_path):
    before = os.umask(0o022)
    try:
        for mask, runs in ((0o022, {"reads", "mode"}), (0o002, {"mode"})):
            os.umask(mask)
            project = Project(tmp_path / str(mask), "--cache-dir", tmp_path / "cache")
            project.write({"data/a": ""})
            project.add("reads", "import os; os.listdir('data'), open('data/a').read()")
            project.add("mode", "import os; os.stat('data/a').st_mode")
            assert project.ran() == runs
    finally:
        os.umask(before)


def test_a_pass_that_went_back_to_a_checkpoint_has_all_its_files(project):
    project.write({"before": "", "after": ""})
    for name in ("before", "after"):
        first, last = (f"open('{name}').read()" if name == n else "1" for n in ("before", "after"))
        project.add(name, "%checkpoint", first, "%undo", last)
    assert [project.ran(), project.ran()] == [{"before", "after"}, set()]
    project.write({"before": "a", "after": "a"})
    assert project.ran() == {"before", "after"}


def test_it_runs_when_what_its_sandbox_lacks_appears_outside(project, tmp_path):
    project.add("variable", "import os; os.environ.get('STAGE_OF_TEST', 'dev')")
    project.add("file", f"import os; os.path.exists('{tmp_path}/outside.csv')")
    project.add("link", "ls data/ || true", kernel="bash")
    project.add("saves", "open('/tmp/saved by a cached notebook', 'w').write('a')")
    project.add("alone", "1")
    (project.folder / "data").symlink_to(tmp_path / "disk")
    project.ran()
    assert project.ran() == {"saves"}, project.reports
    (tmp_path / "outside.csv").touch()
    (tmp_path / "disk").mkdir()
    assert project.ran(env={"STAGE_OF_TEST": "prod"}) == {"saves", "variable", "file", "link"}
    assert {project.reports[name]["status"] for name in ("variable", "file", "link")} == {"failed"}


def test_an_old_kernel_is_not_traced(project, monkeypatch):
    project.add("a", "1")
    system, node, _, version, machine = os.uname()
    monkeypatch.setattr(
        os, "uname", lambda: os.uname_result((system, node, "5.4.0", version, machine))
    )
    tracing.plan.cache_clear()
    assert project.ran() == project.ran() == {"a"}
    assert project.reports["a"]["status"] == "passed" and "5.7" in project.reports["a"]["notes"][0]


def test_no_cell_can_write_to_it(tmp_path):
    attempts = "touch a/cache/forged || mv a/cache a/moved || mv a moved || echo refused"
    path = notebook(tmp_path / "n.ipynb", attempts, kernel="bash")
    flags = ["run", ".", "--cache-dir", "a/cache", "--inplace"]
    assert kpool(*flags, "--sandbox", "bubblewrap", cwd=tmp_path).returncode == 0
    assert printed(path) == "refused\n"
    done = kpool(*flags, "--sandbox", "process", cwd=tmp_path)
    assert done.returncode == 2 and "give --cache-dir a folder outside it" in done.stdout
    assert "could write to" in kpool(*flags, "--cache-dir", ".", cwd=tmp_path).stderr
