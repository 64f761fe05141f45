"""Against a real server, such as llama.cpp's. It proves the wiring, whatever the model's skill.

TEST_MODEL_URL=http://127.0.0.1:18734/v1 TEST_MODEL=smol pytest tests/extensions/test_real_model.py
"""

import asyncio
import os

import pytest

from kernel_pool_extensions.generation import generate
from kernel_pool_extensions.model import Model

# Without a server there is nothing to collect, and so nothing to skip.
__test__ = bool(os.environ.get("TEST_MODEL_URL"))
pytestmark = pytest.mark.timeout(900)


def model(**options):
    name, url = os.environ.get("TEST_MODEL", "smol"), os.environ["TEST_MODEL_URL"]
    return Model(name, url, os.environ.get("TEST_MODEL_KEY"), timeout=300, **options)


def test_a_cut_is_noticed_and_tokens_are_counted():
    chat = model(reply_tokens=4).chat("You write Python.")
    reply = asyncio.run(chat.ask("Write a long program that sorts a list."))
    assert reply.text and reply.cut_off and reply.code("python") is None
    assert chat.budget.requests == 1 and chat.budget.tokens > 4


def test_its_code_is_run_and_verified(pool):
    """A small model samples badly now and then, so it has several pieces of work to get one right."""
    how = {"function": "add", "examples": [((2, 3), 5), ((10, -4), 6), ((7, 8), 15)]}
    prompt = "Write a Python function add(a, b) that returns the sum of a and b."
    results = (
        generate(prompt, mode="model", model=model(reply_tokens=120), pool=pool, **how)
        for _ in range(3)
    )
    result = next(each for each in results if each.ok)
    assert result.verdict.verified
    with pool.session() as session:
        session.run(result.code)
        assert session.call("add", 123, 877) == 1000


def test_what_it_cannot_get_right_is_refused(pool):
    examples = [((2, 3), 5), ((2, 3), 6)]
    small = model(reply_tokens=120, max_requests=2)
    result = generate("Write add(a, b).", mode="model", examples=examples, model=small, pool=pool)
    assert (result.code, len(result.refused)) == (None, 2)
