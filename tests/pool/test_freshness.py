"""A pool that lives long gives each new session what the host has now."""

import os
import shutil
import subprocess
import sys

import pytest

import kernel_pool as kp
from index import wheel
from kernel_pool.kernels.packages.fetching import uv
from support import PATIENCE, available, descendants, running, succeeds, wait_for


def replace(path, text):
    (new := path.with_name("new")).write_text(text)
    new.replace(path)


def next_value(pool, code, language="python"):
    with pool.session(language) as session:
        value = succeeds(session, code).value
    pool.wait_ready()
    return value


def test_a_replaced_file_folder_link_or_variable_reaches_new_sessions(
    sandbox, tmp_path, monkeypatch
):
    file, folder, link = tmp_path / "file", tmp_path / "folder", tmp_path / "link"
    for name in ("folder", "a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x").write_text(name)
    file.write_text("old")
    link.symlink_to("a")
    monkeypatch.setenv("STAGE", "old")
    paths = [str(file), f"{folder}/x", f"{link}/x"]
    code = f"import os; [*(open(path).read() for path in {paths}), os.environ['STAGE']]"
    policy = kp.Policy(sandbox=sandbox, read=[file, folder, link], env=["STAGE"], timeout=PATIENCE)
    with kp.Pool(policy) as pool:
        assert next_value(pool, code) == ["old", "folder", "a", "old"]
        hits = pool.stats().warm_hits
        file.write_text("edited")
        (folder / "y").touch()
        assert next_value(pool, code)[0] == "edited" and pool.stats().warm_hits == hits + 1
        replace(file, "new")
        assert next_value(pool, code)[0] == "new"
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "b", folder)
        assert next_value(pool, code)[1] == "b"
        link.unlink()
        link.symlink_to("b")
        assert next_value(pool, code)[2] == "b"
        monkeypatch.setenv("STAGE", "new")
        assert next_value(pool, code)[3] == "new"


def test_an_open_session_keeps_its_state_and_never_passes_on_a_replaced_file(sandbox, tmp_path):
    (file := tmp_path / "file").write_text("old")
    code, before = f"open({str(file)!r}).read()", descendants()
    with kp.Pool(kp.Policy(sandbox=sandbox, read=[file], timeout=PATIENCE), warm=0) as pool:
        old = pool.session()
        assert succeeds(old, f"x = {code}; x").value == "old"
        first = descendants() - before
        replace(file, "new")
        assert next_value(pool, code) == "new"
        for cell in (code, "y = x * 2"):
            result = old.run(cell)
            assert not result.ok and f"{file} has been replaced" in result.message
        assert old.get("y") == "oldold"
        old.close()
        wait_for(lambda: not running(first))


def test_an_open_session_follows_what_is_replaced_inside_a_granted_folder(open_session, tmp_path):
    (file := tmp_path / "file").write_text("old")
    session = open_session(read=[tmp_path, file])
    replace(file, "new")
    assert succeeds(session, f"open({str(file)!r}).read()").value == "new"


def test_a_cell_cannot_point_a_grant_elsewhere_for_the_next_session(pool, tmp_path, canary):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "data").mkdir()
    (work / "data").symlink_to(tmp_path / "data")
    policy = kp.Policy(workdir=work, read=[work / "data"])
    with pool.session("bash", policy=policy) as session:
        session.run(f"ln -sfn {canary.parent} data")
    assert (work / "data").resolve() == canary.parent
    with pytest.raises(kp.InvalidRequest, match="a link that a session could have made"):
        pool.session("bash", policy=policy)


@pytest.mark.parametrize(
    ("sandbox", "language"),
    [("bubblewrap", "python"), ("bubblewrap", "ipykernel"), ("docker", "python")],
)
def test_an_edited_module_is_preloaded_again(sandbox, language, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text("from .deep import x")
    (module := tmp_path / "mine" / "deep.py").write_text("x = 1")
    policy = kp.Policy(sandbox=available(sandbox), workdir=tmp_path, timeout=PATIENCE)
    code = "import sys; sys.modules['mine'].x"
    with kp.Pool(policy, preload=["mine"]) as pool:
        assert next_value(pool, code, language) == 1
        module.write_text("x = 22")
        assert next_value(pool, code, language) == 22


def test_a_module_that_is_edited_before_the_first_session_or_a_restart(tmp_path):
    (module := tmp_path / "mine.py").write_text("x = 1")
    with kp.Pool(kp.Policy(workdir=tmp_path, timeout=PATIENCE), preload=["mine"], warm=0) as pool:
        pool.wait_ready()
        module.write_text("x = 22")
        session = pool.session()
        assert succeeds(session, "import mine; mine.x").value == 22
        session.restart()
        module.write_text("x = 333")
        assert succeeds(session, "import mine; mine.x").value == 22  # as any running program
        session.restart()
        result = session.run("import mine; mine.x")
        assert not result.ok and f"{module} has changed" in result.message


def test_an_upgraded_package_reaches_new_sessions(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/python3*/site-packages")
    (site / "ours.pth").write_text(os.path.dirname(pytest.__path__[0]))

    def install(version):
        name, data = wheel("thing", version, {"thing.py": f"v = {version}"})
        (tmp_path / name).write_bytes(data)
        command = [uv(), "pip", "install", "--no-index", "--python", tmp_path / "env"]
        subprocess.run([*command, tmp_path / name], check=True, capture_output=True)

    install("1.0")
    code = "import thing; thing.v"
    policy = kp.Policy(python=tmp_path / "env", timeout=PATIENCE)
    with kp.Pool(policy, preload=["thing"]) as pool:
        assert next_value(pool, code) == 1
        install("2.0")
        assert next_value(pool, code) == 2


def test_a_working_folder_that_is_a_link_brings_its_new_preloads(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").write_text(f"x = {name!r}")
    (current := tmp_path / "current").symlink_to("a")
    with kp.Pool(kp.Policy(workdir=current, timeout=PATIENCE), preload=["mine"]) as pool:
        assert next_value(pool, "import mine; mine.x") == "a"
        current.unlink()
        current.symlink_to("b")
        assert next_value(pool, "import mine; mine.x") == "b"


def test_what_is_protected_and_cleaned_follows_the_project(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    code = "import os; [os.access('.envrc', os.W_OK), open('.git/config').read()]"
    with kp.Pool(kp.Policy(sandbox="bubblewrap", workdir=tmp_path, timeout=PATIENCE)) as pool:
        next_value(pool, code)
        (tmp_path / ".envrc").touch()
        assert next_value(pool, code)[0] is False
        with (tmp_path / ".git" / "config").open("a") as file:
            file.write('[remote "far"]\nurl = https://me:tweet@kpool.invalid/it\n')
        settings = next_value(pool, code)[1]
        assert "kpool.invalid/it" in settings and "tweet" not in settings
