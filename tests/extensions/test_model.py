import asyncio
import email.utils
import time
import traceback

import pytest

import kernel_pool as kp
from endpoint import DROP, HANG, Endpoint, Say, Status
from kernel_pool.errors import InvalidRequest
from kernel_pool_extensions.model import BudgetSpent, Model, ModelFailed, Reply, fenced, required

KEY = "made-up-key-0123456789"


def ask(model, *questions):
    async def converse():
        chat = model.chat("Be brief.")
        return [await chat.ask(question) for question in questions or ["hello"]][-1]

    return asyncio.run(converse())


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, which are recorded and not made."""
    asked, sleep = [], asyncio.sleep

    async def record(seconds):
        asked.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record)
    return asked


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "kpool").mkdir()
    return tmp_path / "kpool" / "config.toml"


@pytest.mark.quick
def test_a_conversation_is_sent_whole_with_the_key():
    with Endpoint("<think>hm</think>\none", "two") as endpoint:
        assert ask(endpoint.model(key=KEY), "a", "b \udc80") == Reply("two")
    last = endpoint.requests[1]
    assert (last.path, last.body["model"]) == ("/v1/chat/completions", "scripted")
    assert last.text == "Be brief.\na\none\nb ?"
    assert last.headers["authorization"] == f"Bearer {KEY}"


def test_failures_that_may_pass_are_tried_again(pauses):
    date = email.utils.formatdate(time.time() - 5, usegmt=True)
    script = [Status(429, retry_after=7), Status(503), DROP, Status(429, retry_after=date), "ok"]
    with Endpoint(*script) as endpoint:
        assert ask(endpoint.model(retries=4)).text == "ok"
    assert (pauses, len(endpoint.requests)) == ([7, 1, 2], 5)


def test_bodies_that_are_no_completion_are_tried_again(pauses):
    bodies = [b"<html>", b"", b"[]", b'{"choices": []}', b'{"choices": [1]}', b"[" * 50_000]
    parts = Say([{"type": "text", "text": "ok"}], tokens=None)
    with Endpoint(*(Status(200, body) for body in bodies), Say(5), parts) as endpoint:
        assert ask(endpoint.model(retries=7)).text == "ok"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ([Status(500)] * 2, "answered 500.*2 tries"),
        ([Status(401, f"bad key {KEY}\n\x1b]0;x")], r"bad key \*\*\*.*check KPOOL_MODEL_KEY"),
        ([Status(404)], "ends in /v1"),
        ([Status(429, retry_after=3600)], "asks for 3600 s"),
        ([Status(307, headers={"Location": "/v1/elsewhere"})], "redirects are not followed"),
        ([Status(200, KEY.encode())] * 2, "no chat completion"),
        ([Status(200, b" " * (3 << 20))], "more than 2 MiB"),
        ([Status(500, b" " * (3 << 20))], "more than 2 MiB"),
    ],
)
def test_a_failure_is_one_line_without_the_key(script, said, pauses):
    with Endpoint(*script) as endpoint, pytest.raises(ModelFailed, match=said) as caught:
        ask(endpoint.model(key=KEY, retries=1))
    assert len(endpoint.requests) == len(script)
    assert str(caught.value).isprintable()
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_never_answers_times_out():
    with Endpoint(HANG) as endpoint, pytest.raises(ModelFailed, match=r"no reply in 0\.2 s"):
        ask(endpoint.model(timeout=0.2, retries=0))


def test_the_budget_stops_requests_before_they_are_sent():
    with Endpoint("a", "b") as endpoint, pytest.raises(BudgetSpent, match="2 requests"):
        ask(endpoint.model(max_requests=2), "1", "2", "3")
    with Endpoint(Say("a", tokens=99)) as endpoint, pytest.raises(BudgetSpent, match="1 of 100"):
        ask(endpoint.model(max_tokens=100), "1", "2")
    assert [request.body["max_tokens"] < 100 for request in endpoint.requests] == [True]


def test_what_is_meant_for_openai_goes_to_no_other_address(monkeypatch):
    with Endpoint("ok") as endpoint, Endpoint() as other:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", KEY)
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: {KEY}\nX-Key: {KEY}")
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        ask(endpoint.model())
    assert KEY not in repr(endpoint.requests)
    assert "authorization" not in endpoint.requests[0].headers
    assert other.requests == []


def test_the_default_address_alone_takes_openais_key(monkeypatch):
    with Endpoint("ok") as endpoint:
        monkeypatch.setattr("kernel_pool_extensions.model.chat.HOSTED", endpoint.url)
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        with pytest.raises(InvalidRequest, match="neither an address nor a key"):
            ask(Model("hosted"))
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        ask(Model("hosted"))
    [request] = endpoint.requests
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert request.body["max_completion_tokens"] == 4096


def test_the_key_enters_no_sandbox_and_no_repr(monkeypatch):
    look = "import os\nprint(dict(os.environ), open('/proc/self/environ').read())\n"
    with Endpoint(
        lambda request: fenced(f"{look}print({request.headers!r})", "python")
    ) as endpoint:
        for name, value in {**endpoint.variables, "KPOOL_MODEL_KEY": KEY}.items():
            monkeypatch.setenv(name, value)
        model = required(None, "this")
        code = ask(model).code("python")
    seen = kp.execute(code, policy=kp.Policy(sandbox="bubblewrap")).stdout
    assert "PATH" in seen and "Bearer ***" in seen
    assert KEY not in seen + repr(model) + repr(model.chat("x"))


def test_variables_come_before_the_users_file(settings_file, monkeypatch):
    with Endpoint("a") as first, Endpoint("b") as second:
        settings_file.write_text(
            f'[model]\nname = "filed"\nurl = "{first.url}/"\nkey = "{KEY}"\nmax-requests = 3'
        )
        assert Model.configured().max_requests == 3
        ask(Model.configured())
        for name, value in second.variables.items():
            monkeypatch.setenv(name, value)
        ask(Model.configured())
    assert first.requests[0].body["model"] == "filed"
    assert first.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert second.requests[0].body["model"] == "scripted"
    assert "authorization" not in second.requests[0].headers


def test_a_project_cannot_choose_the_model(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.kpool.model]\nname = "theirs"')
    monkeypatch.chdir(tmp_path)
    assert Model.configured() is None
    with pytest.raises(InvalidRequest, match=r"^this needs a model: set KPOOL_MODEL"):
        required(None, "this")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('model = "x"', "not a table"),
        ('[model]\nnmae = "x"', "did you mean 'name'"),
        ('[model]\nname = "x"\nurl = "localhost:80"', "not an HTTP address"),
        ('[model]\nname = "x"\nurl = 5', "not an HTTP address"),
        (f'[model]\nname = "x"\nurl = "http://u:{KEY}@localhost"', "holds a user"),
        (f'[model]\nname = "x"\nkey = "{KEY}\\nmore"', "one word"),
        ('[model]\nname = "x"\ntimeout = nan', "timeout cannot be nan"),
        ('[model]\nname = "x"\nretries = 1.5', "whole number"),
    ],
)
def test_bad_settings_are_named(settings_file, text, said):
    settings_file.write_text(text)
    with pytest.raises(InvalidRequest, match=said) as caught:
        Model.configured()
    assert KEY not in str(caught.value)


F, G = "def f(x):\n    return x + 1000\n", "def f(x):\n    return x\n"
DOCUMENTED = 'def f():\n    """\n    ```\n    f()\n    ```\n    """\n'


@pytest.mark.parametrize(
    ("text", "cut_off", "code"),
    [
        (F, False, F),
        (f"Sure! Here it is:\n\n{F}\nThis adds to x (a number).", False, F),
        (f"Here: ```py\n{F.rstrip()}```", False, F),
        (f"```python\n{F}```".replace("\n", "\r\n"), False, F),
        (f"~~~\n{F}~~~", False, F),
        ("1. Write:\n   ```python\n   def f(x):\n       return x\n   ```", False, G),
        (f"```sh\npip install a b c d e f g h i j k l\n```\n```python\n{G}```", False, G),
        (f"```python\n{F}```\nUse:\n```python\nprint(f(1))\n```\n```\n1001\n```", False, F),
        (f"Wrong:\n```python\n{F}```\nRight:\n```python\n{G}```", False, G),
        (f"<think>\n```python\n{F}```\n</think>\n```python\n{G}```", False, G),
        (f"```python\n{F}```\n</think>\n{G}", False, G),
        (f"```python\n{DOCUMENTED}```", False, DOCUMENTED),
        (fenced("s = '''\n```\n'''", "python"), False, "s = '''\n```\n'''\n"),
        ("```python\nx = '<think>a</think>'\n```", False, "x = '<think>a</think>'\n"),
        (f"```python\n{F}", False, F),
        (f"```python\n{F}```\nThis func", True, F),
        (f"```python\n{F}", True, None),
        (F, True, None),
        (f"<think>\n```python\n{F}```", True, None),
        ("I am sorry, but I cannot help with that.", False, None),
        ("```js\nlet x = 1\n```", False, None),
        ("```python\n```", False, None),
        ("", False, None),
    ],
)
def test_code_is_found_in_a_reply(text, cut_off, code):
    assert Reply(text, cut_off).code("python") == code


def test_a_language_has_several_tags_and_a_cut_is_reported():
    with Endpoint(Say("```ts\nlet x = 1\n```\nSo", finish="length")) as endpoint:
        reply = ask(endpoint.model())
    assert (reply.cut_off, reply.code("deno"), reply.code("sql")) == (True, "let x = 1\n", None)
