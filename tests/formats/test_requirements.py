import pytest

import kernel_pool as kp
from kernel_pool.formats import requirements

pytestmark = pytest.mark.quick

BLOCK = (
    '# /// script\n# requires-python = ">=3.9"\n# dependencies = [\n#   "a[b]>=1",\n#\n# ]\n# ///'
)


@pytest.mark.parametrize(
    "source",
    [
        BLOCK,
        f"#!/bin/x\n{BLOCK}\n# a comment\ncode",
        BLOCK.replace("\n", "\r\n"),
        BLOCK.replace("\n", " \n"),
    ],
)
def test_a_block_in_any_spelling(source):
    assert requirements.declared(["1", source], "python") == requirements.Declared(
        ("a[b]>=1",), ">=3.9"
    )


@pytest.mark.parametrize("source", [BLOCK.removesuffix("# ///"), BLOCK.replace("script", "other")])
def test_what_is_not_a_block_declares_nothing(source):
    assert requirements.declared([source], "python") == requirements.Declared()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("dependencies = [", "is wrong"),
        ("dependencies = 'a'", "list of strings"),
        ("dependencies = ['--index-url=x']", "not a requirement"),
        ("dependencies = ['a @ http://127.0.0.1/a.whl']", "only --with may name"),
        ("dependencies = ['../a']", "only --with may name"),
        ("dependencies = ['a.whl']", "only --with may name"),
        ("requires-python = 'three'", "is wrong"),
        ("# ///\n\n# /// script"[2:], "two"),
    ],
)
def test_a_wrong_block_is_refused(body, words):
    with pytest.raises(kp.InvalidRequest, match=words):
        requirements.declared([f"# /// script\n# {body}\n# ///"], "python")


def test_deno_imports():
    code = """
        import a from "npm:a@^1.2/sub"; import {b} from 'jsr:@s/b'
        import "npm:@s/c"; await import("npm:d"); const text = "npm:no"
        // import "npm:no"
        /* import "npm:no"
        */ import e from "./e.ts"
    """
    found = requirements.declared([code, code], "deno").packages
    assert found == ("npm:a@^1.2/sub", "jsr:@s/b", "npm:@s/c", "npm:d")


@pytest.mark.parametrize(
    "package", ["", "-e .", "a\nb", "a b", "./gone.whl", ".", "npm:--allow-all"]
)
def test_a_policy_refuses_what_is_not_a_package(package):
    with pytest.raises(ValueError, match="packages"):
        kp.Policy(packages=[package])
