"""`mask`, and that a canary gets into nothing that is saved or logged."""

import asyncio
import base64
import html
import json
import logging
import pprint
import random
import reprlib
import shlex
import string
import textwrap
import urllib.parse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernel_pool as kp
from front_ends import Front, install
from kernel_pool.hooks import Cell
from kernel_pool.sdk import mask, secrets_of
from kernel_pool_analysis import Redact
from support import cell, kpool, notebook, succeeds

BODY = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=156))
CANARY = BODY[:40]
GITHUB, OPENAI = "ghp_" + BODY[:36], "sk-" + f"proj-{BODY}"
JWT = "eyJ" + f"{BODY[:33]}.eyJ{BODY[33:110]}.{BODY[110:]}"


def shows(text, secret=BODY, size=6):
    """The parts of the secret in the text, read across line ends and escapes."""
    letters = "".join(filter(str.isalnum, text.replace("\\n", "")))
    return [
        secret[at : at + size]
        for at in range(len(secret) - size + 1)
        if secret[at : at + size] in letters
    ]


def parts(text, width):
    return [text[at : at + width] for at in range(0, len(text), width)]


SPLITS = {
    "wrapped": "\n".join,
    "for Windows": "\r\n".join,
    "indented": "\n      ".join,
    "in a string that goes on": lambda some: "('" + "'\n '".join(some) + "')",
    "in bytes that go on": lambda some: "(b'" + "'\n b'".join(some) + "')",
    "added up": lambda some: '"' + '" +\n  "'.join(some) + '"',
    "in a shell": "\\\n".join,
    "in a box": lambda some: "│ " + "   │\n│ ".join(some) + " │",
    "quoted": "\n> ".join,
    "wrapped, in a repr": lambda some: repr("\n".join(some)),
    "in a list": lambda some: pprint.pformat(some, width=1),
    "in HTML": "<br>".join,
    "coloured": "\x1b[0m\x1b[38;5;28m".join,
    "coloured and wrapped": "\x1b[0m\n\x1b[32m".join,
}


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.quick
def test_a_split_value_is_masked_whole(how):
    for width in range(1, len(CANARY)):
        text = f"Before: {SPLITS[how](parts(CANARY, width))}\nAfter"
        masked = mask(text, [CANARY])
        assert masked.startswith("Before: ") and masked.endswith("\nAfter")
        assert masked.count("\n") == text.count("\n")
        left = (
            masked[8:-6].replace("\x1b[38;5;28m", "").replace("\x1b[32m", "").replace("\x1b[0m", "")
        )
        assert not any(map(str.isalnum, left.replace("(b'", ""))), (width, masked)


@pytest.mark.parametrize("how", SPLITS)
@pytest.mark.parametrize(
    "token", [GITHUB, OPENAI, JWT, "hf_" + BODY[:34], f"Bearer {BODY}"], ids=len
)
@pytest.mark.quick
def test_a_split_token_is_known_by_its_form(how, token):
    for width in range(10, 80):
        masked = mask(f"Before: {SPLITS[how](parts(token, width))}\nAfter")
        assert masked.startswith("Before: ") and masked.endswith("\nAfter")
        assert not shows(masked, size=8), (width, masked)


@pytest.mark.quick
def test_a_value_is_masked_in_each_spelling():
    value = f"{BODY[:9]} é'<\"\\&/+{BODY[9:18]}"
    spellings = [
        repr(value),
        ascii(value),
        json.dumps(repr(value)),
        repr(value.encode()),
        shlex.quote(value),
        html.escape(value),
        urllib.parse.quote(value),
        urllib.parse.quote_plus(value),
        value.replace("'", "''"),
        textwrap.fill(value, 12),
        pprint.pformat(value, width=8),
    ]
    for each in spellings:
        assert not shows(mask(each, [value]), size=2), each
    for lead in range(60):  # so that a line of 76 ends at each place in it
        encoded = base64.encodebytes(b"." * lead + CANARY.encode() + b"....")
        for text in (encoded.decode(), repr(encoded)):
            assert not shows(
                mask(text, [CANARY]),
                base64.b64encode(b"." * (lead % 3) + CANARY.encode()).decode()[4:],
                5,
            )


def test_a_cut_value_is_masked():
    for size in range(4, len(CANARY)):
        assert mask(f"{CANARY[:size]}... …{CANARY[-size:]}", [CANARY]) == "***... …***"
    for size in range(6, 13):
        assert mask(f"{CANARY[:size]} and {CANARY[-size:]}", [CANARY]) == "*** and ***"
    for at in range(len(CANARY) - 7):
        assert mask(f"é{CANARY[at : at + 8]}é", [CANARY]) == "é***é"
    assert mask(reprlib.repr(CANARY), [CANARY]) == "'***...***'"
    assert mask(f"{GITHUB[:15]}...") == "***..."


@pytest.mark.parametrize(
    "text",
    [
        "sk-learn\nnumpy\npandas\nscipy\nmatplotlib\nh5py\n",
        "ASIA\nEUROPE\nAFRICA\nOCEA\n",
        "hf_model\nsomething\nother\nwords\nand\nmore\nof\nthem\n",
        "Password, basicConfiguration2Do4567\nEnter your password:\nsomething1\n",
        "postgres is in production at example.com, with a password",
        "12 34, 1.234 and 12,34; 0.314159265 in machine learning",
    ],
)
def test_ordinary_text_stays(text):
    values = ["postgres://app:hunter%402@db.example.com/production", "1234", "a3141592653bC9x"]
    assert (
        mask(text, [*values, "supersecretpassword", "machinelearning1", "Sup3rSecretPassword"])
        == text
    )


def test_the_line_after_a_token_stays():
    commit = "9f8e7d6c5b4a39281706f5e4d3c2b1a098765432"
    assert mask(f"{GITHUB}\n{commit}\n{OPENAI}\nDone\n") == f"***\n{commit}\n***\nDone\n"


@pytest.mark.parametrize(
    "unit", [" ", "',", "\\", "\n ", "\x1b[", "key=", "://", "ghp_a1\n", "eyJa1B", "a"]
)
def test_a_hostile_text_ends(unit):
    """In time that went with the square of its size, this would take hours."""
    text = (unit * 200_000)[:200_000]
    assert mask(text, [CANARY, "a" * 30 + "b", "x y z w"]).count("\n") == text.count("\n")


def test_mask_says_what_it_takes():
    for wrong in (lambda: mask(b"x"), lambda: mask("x", "one value"), lambda: secrets_of("pool")):
        with pytest.raises(kp.InvalidRequest):
            wrong()


@settings(max_examples=200, deadline=None)
@given(
    st.sampled_from([*SPLITS.values()]),
    st.sampled_from([BODY[50:90], GITHUB, OPENAI]),
    st.integers(10, 76),
    st.integers(1, 60),
)
def test_a_split_secret_may_come_in_any_writes(split, secret, width, size):
    async def through(chunks):
        hook, about = Redact([BODY[50:90]]), Cell("", "python", 1, "id")
        outputs = [{"output_type": "stream", "name": "stdout", "text": each} for each in chunks]
        passed = [await hook.on_output(about, each) for each in outputs]
        return "".join(each["text"] for each in (*passed, *await hook.flush_output(about)))

    text = f"Before: {split(parts(secret, width))}\nAfter"
    shown = asyncio.run(through(parts(text, size)))
    assert shown.startswith("Before: ") and shown.endswith("\nAfter")
    assert shown.count("\n") == text.count("\n") and not shows(shown, size=8)


WIDGETS = """
import ipywidgets, traitlets
class Blob(ipywidgets.DOMWidget):
    data = traitlets.Bytes().tag(sync=True)
box, blob = ipywidgets.Text(key), Blob(data=b'\\xff\\x00' + key.encode() + b'\\x00')
later = ipywidgets.Textarea(); later.value = key[:20] + '\\n' + key[20:]
out = ipywidgets.Output(); out.append_stdout(key)
display(box, blob, later, out)
"""


def buffers_of(saved):
    models = saved["metadata"]["widgets"]["application/vnd.jupyter.widget-state+json"]["state"]
    return [
        base64.b64decode(e["data"]) for model in models.values() for e in model.get("buffers", ())
    ]


@pytest.mark.parametrize("flags", ["--secret API_KEY", "--env API_KEY --hook redact"])
def test_nothing_that_a_run_writes_has_the_canary(tmp_path, flags):
    project, out = tmp_path / "project", tmp_path / "out"
    notebook(
        project / "passes.ipynb",
        "import base64, os, pprint, textwrap, time; key = os.environ['API_KEY']",
        WIDGETS,
        "for line in textwrap.wrap(key, 7): print(line, flush=True); time.sleep(0.02)",
        "pprint.pprint(key.encode(), width=12); print(key[:9] + '\\x1b[31m' + key[9:], key[:11])",
        "print(key[:20], end='', flush=True); display(1); print(key[20:])",
        "!false {key}",
        cell("raise KeyError(textwrap.fill(key, 11))", "raises-exception"),
    )
    notebook(project / "fails.ipynb", f"raise OSError({CANARY!r})")
    files = {"--junit": "j.xml", "--report": "r.html", "--audit": "audit", "--cache-dir": "cache"}
    words = [word for flag, name in files.items() for word in (flag, out / name)]
    out.mkdir()
    done = kpool(
        "run",
        ".",
        *flags.split(),
        "-vv",
        "--json",
        "-j1",
        "-o",
        out,
        *words,
        cwd=project,
        env={"API_KEY": CANARY},
    )
    assert json.loads(done.stdout)["counts"]["failed"] >= 1, done.stderr
    saved = json.loads((out / "passes.ipynb").read_text())
    assert buffers_of(saved) == [b"\xff\x00" + b"*" * 40 + b"\x00"]
    failed = json.loads((out / "fails.ipynb").read_text())
    (out / "fails.ipynb").write_text(json.dumps(failed["cells"][0]["outputs"]))  # not its code
    written = {path.name: path.read_text() for path in out.rglob("*") if path.is_file()}
    for name, text in {"stdout": done.stdout, "stderr": done.stderr, **written}.items():
        assert not shows(text, CANARY), name


def test_a_session_its_audit_file_and_the_log_have_no_canary(tmp_path, caplog):
    policy = kp.Policy(env={"API_KEY": BODY[50:90], "STAGE": "production"})
    pool = kp.Pool(policy, warm=0, hooks=[Redact()], audit=tmp_path / "audit")
    with pool, pool.session() as session:
        assert secrets_of(session) == secrets_of(pool) == (BODY[50:90],)
        session.set("key", GITHUB)
        succeeds(session, WIDGETS)
        saved = session.to_notebook()
        hidden = "class Quiet(list):\n    __repr__ = lambda _: 'quiet'\nQuiet([key])"
        assert not shows(succeeds(session, hidden).model_dump_json())
        assert succeeds(session, "[1, 'plain']").value == [1, "plain"]
        succeeds(session, f"a, b = {GITHUB!r}, {BODY[50:90]!r}")
    assert not shows(json.dumps(saved)) and buffers_of(saved) == [b"\xff\x00" + b"*" * 40 + b"\x00"]
    assert "a, b = '***', '***'" in (tmp_path / "audit").read_text()
    try:
        raise ValueError(GITHUB)
    except ValueError:
        logging.getLogger("kernel_pool").exception("with %s", GITHUB)
    assert "with ***" in caplog.text and "ValueError: ***" in caplog.text


def test_a_front_end_gets_no_canary_in_widgets_or_between_cells(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    install("-l", "python", "--name", "masked", "--hook", "redact", "--standalone")
    slowly = (
        "import time\ndef heard(change):\n    box.placeholder = key\n"
        "    for part in key[:9], key[9:20], key[20:]: print(part, end='', flush=True); time.sleep(0.05)\n"
        "box.observe(heard, 'value')"
    )
    with Front("kpool-masked-python", tmp_path) as front:
        front.run(f"key = {GITHUB[::-1]!r}[::-1]")
        made = front.run(f"{WIDGETS}\n{slowly}")
        box = next(
            e for e in made.of("comm_open") if e["data"]["state"]["_model_name"] == "TextModel"
        )
        typed = {"method": "update", "state": {"value": f"{GITHUB} "}, "buffer_paths": []}
        ran = front.collect(
            front.send("comm_msg", {"comm_id": box["comm_id"], "data": typed}), None
        )
    assert box["data"]["state"]["value"] == ran.stream() == "***"
    states = {each["data"]["method"]: each["data"]["state"] for each in ran.of("comm_msg")}
    assert states == {"echo_update": {}, "update": {"placeholder": "***"}}
    for each in (*made.messages, *ran.messages):
        assert not shows(str([each["content"], [*map(bytes, each["buffers"])]]))
