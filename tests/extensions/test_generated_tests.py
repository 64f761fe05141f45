import re

import pytest

import kernel_pool as kp
from kernel_pool_extensions import generate_tests
from support import succeeds

MODULE = """\
import os
import random


def postage(grams: int, code: str) -> float:
    if grams < 0:
        raise ValueError("a weight cannot be negative")
    if code.startswith("EXP-") and grams * 3 == 7311:
        return 99.5
    return 1.5 if grams <= 100 else 4.0


def roll(sides: int) -> float:
    return random.random()


def wipe(name: str) -> None:
    os.remove(name)
"""
PYTEST = (
    "import os, pytest; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'\n"
    "int(pytest.main(['-q', '-p', 'no:cacheprovider', '--assert=plain', 'test_post.py']))"
)

pytestmark = pytest.mark.xdist_group("generated tests")


@pytest.fixture(scope="module")
def made(pool, tmp_path_factory):
    path = tmp_path_factory.mktemp("module") / "post.py"
    path.write_bytes(b"\xef\xbb\xbf" + MODULE.replace("\n", "\r\n").encode())
    found = generate_tests(path, seconds=170, pool=pool)
    assert [*path.parent.iterdir()] == [path]
    return found


def test_every_branch_is_reached_and_the_tests_are_labelled(made):
    assert made.verdict.verified and made.finished
    assert (made.coverage.covered_branches, made.coverage.branches) == (4, 4)
    assert "OBSERVED" in made.code and "2437" in made.code
    for label in ("normal", "edge", "random", "branch"):
        assert f"def test_postage_observed_{label}_1" in made.code


def test_what_varies_is_not_pinned_and_what_has_effects_is_not_called(made):
    assert "wipe: no test makes a call that uses files or processes" in made.notes
    assert all("\\x00" in call for call in re.findall(r"wipe\(.*", made.code))  # no file's name
    assert "assert isinstance(roll(3), float)" in made.code


@pytest.mark.quick
def test_the_file_passes_and_notices_a_change(made, python):
    python.upload(made.code.encode(), "test_post.py")
    for text, status in ((MODULE, 0), (MODULE.replace("<= 100", "< 100"), 1)):
        with python.fork() as branch:
            branch.upload(text.encode(), "post.py")
            assert succeeds(branch, PYTEST).value == status


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("def f(:\n", {}, "line 1"),
        ("x = 1\n", {}, "defines no functions"),
        ("def first(): pass\n", {"functions": ["frist"]}, "did you mean 'first'"),
        ("absent.py", {}, "cannot read .*absent.py"),
        ("def f(): pass\n", {"seconds": 0}, "above 0"),
        ("import absent\ndef f(): pass\n", {}, "--with PACKAGE"),
    ],
)
def test_bad_input_is_named(pool, source, options, said):
    with pytest.raises(kp.InvalidRequest, match=said):
        generate_tests(source, pool=pool, **options)


def test_no_test_pins_a_secret(pool, tmp_path):
    token = "ghp_" + "a1B2c3D4e5" * 3 + "F6g7H8"
    (tmp_path / ".env").write_text(token)
    (tmp_path / "keys.py").write_text(
        "import pathlib\nKEY = pathlib.Path(__file__).with_name('.env').read_text()\n"
        "def header():\n    return {'Authorization': KEY}\ndef one():\n    return 1\n"
    )
    found = generate_tests(tmp_path / "keys.py", seconds=170, pool=pool)
    assert token not in found.model_dump_json() and "one" in found.tests
    assert "looks like a secret" in found.left_out["header"]
