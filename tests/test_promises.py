"""What was promised stays: each name, flag and route that the manual shows, and each stored format.

tests/public.txt lists the former. No file in samples/ may change. The two SQLite samples are opened
in tests/extensions.
"""

import json
import shutil
from pathlib import Path

import pytest

import kernel_pool as kp
from kernel_pool.cli import parser
from kernel_pool.project import settings
from public_surface import Everything, Manual, pinned, surface
from source_tree import public_modules

pytestmark = pytest.mark.quick

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(scope="module")
def shown():
    return surface(Manual.current())


def test_all_that_is_pinned_exists():
    gone = set.union(*pinned()) - surface(Everything())
    assert not sorted(gone), "these were promised, and must stay"


def test_all_that_is_pinned_is_in_the_manual(shown):
    assert not sorted(set.union(*pinned()) - shown), "the manual must go on showing these"


def test_all_that_the_manual_shows_is_pinned(shown):
    new = shown - set.union(*pinned())
    assert not sorted(new), "to promise these for good, run `python tests/public_surface.py`"


def test_each_name_in_an_all_is_in_the_manual(shown):
    names = {f"{module}.{name}" for module, names in public_modules().items() for name in names}
    assert not sorted(names - shown), "document these, or take them out of `__all__`"


def test_a_member_counts_only_in_code_and_beside_its_owner():
    pages = ["A `Policy` has `cpus`, and a timeout. `kpool exec --stdin`", "`memory_mb`, `--json`"]
    found = surface(Manual(pages))
    assert {"kernel_pool.Policy", "Policy.cpus", "kpool exec --stdin"} <= found
    assert not {"Policy.timeout", "Policy.memory_mb", "kpool exec --json"} & found


def test_stored_files_of_the_first_formats_open(tmp_path, monkeypatch):
    from checkouts import command
    from kernel_pool_extensions import Model, Workspace

    for sample, name in [
        ("config-v1.toml", "kpool/config.toml"),
        ("pyproject-v1.toml", "pyproject.toml"),
        ("baseline-v1.json", "baseline.json"),
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLES / sample, tmp_path / name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    chosen = settings.load({}, tmp_path)
    assert (chosen.policy(), chosen.hooks) == (
        kp.Policy(timeout=34, memory_mb=512, allow_hosts=["example.org"]),
        ["lint"],
    )
    assert (Model.configured().max_requests, Workspace(tmp_path)._terms().tests) == (5, ("checks",))
    steps = command("pipeline", "--dry-run", "--json", cwd=tmp_path)[1]["steps"]
    assert [each["grants"] for each in steps] == [
        [],
        ["the secret DEPLOY_TOKEN", "the host example.org"],
    ]

    (tmp_path / "a.py").write_text("print(missing)\n")
    code, review = command("review", "a.py", "--baseline", "baseline.json", "--json", cwd=tmp_path)
    assert (code, review["in_baseline"]) == (0, 1)
    code, said = command("stats", SAMPLES / "audit-v1.jsonl", cwd=tmp_path)
    assert code == 0 and "2 cells" in said and "ZeroDivisionError" in said

    argv = json.loads((SAMPLES / "kernelspec-v1.json").read_text())["argv"]
    given = parser.parse(argv[argv.index("kernel") :])
    assert (given.language, given.memory_mb, given.hooks) == ("python", "512", ["lint"])
