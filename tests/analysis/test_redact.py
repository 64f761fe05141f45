import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernel_pool as kp
from kernel_pool.hooks import Cell
from kernel_pool_analysis import Redact
from support import succeeds

# In pieces, so that a review of this file does not find them.
AWS, GITHUB = "AKIA" + "IOSFODNN7EXAMPLE", "ghp_" + "aB3" * 12
RANDOM = "Zq8rT2m" + "Lp9xvAb12"
KEY = (
    "-----BEGIN RSA PRIVATE"
    + " KEY-----\n"
    + "MIIEowIBAAKCAQEA7bq9\n" * 3
    + "-----END RSA PRIVATE KEY-----"
)
MASKED = {
    f"id {AWS}, ": "id ***, ",
    f"\x1b[31m{GITHUB}\x1b[0m ": "\x1b[31m***\x1b[0m ",
    f"{KEY}\n": "***\n" * 5,
    "DB_PASSWORD=" + "hunter22\n": "DB_PASSWORD=***\n",
    "{'api_key': '" + "f3a9c1e7b5d24680'} ": "{'api_key': '***'} ",
    "postgres://me:" + "s3cr3t@db/x ": "postgres://me:***@db/x ",
    "Bearer " + "9f8e7d6c5b4a39281706\n": "Bearer ***\n",
    "open sesame, said he! ": "***! ",
    f"authorization: token {RANDOM}\n": "authorization: token ***\n",
    f"password: #a&(b{RANDOM} ": "password: *** ",
    f"Pwd={RANDOM};": "Pwd=***;",
    f"OPENAI_KEY    {RANDOM}\n": "OPENAI_KEY    ***\n",
    f"x://u:p@{RANDOM}@h/ ": "x://u:***@h/ ",
    "open sesame, s... ": "***... ",
}
PLAIN = [
    "Training ",
    " 10% tokens: 12345678\r",
    "task-1234567890123456789012345 ",
    "Password: None\n",
    "password = getpass(prompt)\n",
    "password=$DB_PASS ",
    "é\n",
    "open ",
]


async def through(hook, chunks):
    cell = Cell("", "python", 1, "id")
    outputs = [
        await hook.on_output(cell, {"output_type": "stream", "name": "stdout", "text": c})
        for c in chunks
    ]
    return [each["text"] for each in (*outputs, *await hook.flush_output(cell))]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*MASKED, *PLAIN]), max_size=6), st.integers(1, 40), st.randoms())
def test_it_does_not_matter_where_the_chunks_end(parts, longest, random):
    text, chunks = "".join(parts), []
    while text:
        size = random.randint(1, longest)
        chunks.append(text[:size])
        text = text[size:]
    shown = asyncio.run(through(Redact(["open sesame, said he"]), chunks))
    assert "".join(shown) == "".join(MASKED.get(each, each) for each in parts)


def test_ordinary_text_is_not_held_back_and_what_is_held_is_bounded():
    chunks = ["Training", ".", ".", " 50%\r", "token=" + "x" * 100_000]
    shown = asyncio.run(through(Redact(), chunks))
    assert shown[:4] == chunks[:4] and len(shown[4]) > 80_000 and "".join(shown) == "".join(chunks)


@pytest.mark.quick
def test_no_part_of_a_result_has_the_secret(pool, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "plain words")
    with pool.session(policy=pool.policy.model_copy(update={"env": {"MY_TOKEN": None}})) as session:
        session._session._hooks = [Redact()]
        session.set("key", GITHUB)
        heard = []
        slowly = "import os, sys, time\nfor part in key[:2], key[2:20], key[20:]:\n    print(part, end='', flush=True); print(file=sys.stderr, flush=True); time.sleep(0.05)"
        assert succeeds(session, slowly, on_output=heard.append).stdout == "***"
        assert "aB3" not in json.dumps(heard)
        assert (
            succeeds(session, "print(os.environ['MY_TOKEN'], 'gh', end=''); 1").stdout == "*** gh"
        )
        for code in (
            "key",
            "display({'a': [key]})",
            "raise ValueError(key)",
            "print(key, end='', flush=True); os._exit(1)",
        ):
            whole = session.run(code).model_dump_json()
            assert "***" in whole and "aB3" not in whole
    with pytest.raises(kp.InvalidRequest, match="too short"):
        Redact(["abc"])
