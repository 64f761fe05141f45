"""Snippet memory. Tests of search and of the file store their rows without a sandbox."""

import contextlib
import datetime
import json
import math
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_pool.cli.main import main
from kernel_pool.errors import InvalidRequest, KernelPoolError
from kernel_pool_extensions.memory import Memory, Refused, entries, snippets
from kernel_pool_extensions.verifier import Claim, Evidence, Example, Verdict
from support import missing

SAMPLE = Path(__file__).parents[1] / "samples/snippets-v1.sql"
TOKEN = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
# Taken before the fixtures move the cache, so that the model is downloaded only once.
MODELS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
SHELF = [
    ("Parse dates with the standard library", "def read_day(s): return date.fromisoformat(s)", "python", ["time"]),
    ("Parse dates in a pandas column", "def convert(c): return pandas.to_datetime(c)", "python", ["time", "tables"]),
    ("Drop repeated items", "const uniqueItems = (xs) => [...new Set(xs)]", "deno", []),
    ("Größe of a café's folder 文件夹大小", "folder_size() { du -s; }", "bash", []),
    ("Read a reply", "def parseHTTPHeader(line): return line.split(':')", "python", []),
]  # fmt: skip


def put(memory, description, code=None, language="python", tags=()):
    entry = entries.Entry(code or repr(description), language, description, tuple(tags), Claim())
    return memory._store(entry, Verdict(evidence=[Evidence("runs", True)]))


def ids(found):
    return [each.id for each in found]


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def rows(path, query):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


@pytest.fixture
def memory(tmp_path):
    with Memory(tmp_path / "odd ?#% é" / "snippets.db") as made:
        yield made


@pytest.fixture
def shelf(memory):
    for each in SHELF:
        put(memory, *each)
    return memory


@pytest.mark.quick
def test_code_is_stored_with_its_evidence_and_never_with_less(memory, pool):
    code = "def _inner(x):\n    return x\n\ndef same(x):\n    return _inner(x)\n"
    values = [datetime.date(2024, 2, 29), {1: (b"\0", math.inf)}, 2**80]
    examples = [((each,), each) for each in values]
    memory.add(code, "Give it back", tags=["Basic"], examples=examples, pool=pool)
    [found] = Memory(memory.path).list()
    assert (found.code, found.function, found.tags) == (code, "same", ("basic",))
    assert found.examples == tuple(Example(*each) for each in examples)
    assert found.verdict.summary == "Verified: 3 of 3 examples pass"
    assert memory.path.stat().st_mode & 0o077 == 0

    again = memory.add("\ufeff" + code.replace("\n", "\r\n"), "Identity", tags="pure", pool=pool)
    assert (again.id, again.tags, again.verdict) == (found.id, ("basic", "pure"), found.verdict)
    assert (ids(memory.search("identity")), memory.search("give")) == ([found.id], [])


def test_code_that_fails_is_refused(memory, pool):
    with pytest.raises(Refused, match=r"f\(1\) should give 3, but gave 2") as refusal:
        memory.add("def f(x): return 2 * x", "Triple", examples=[(1, 3)], pool=pool)
    assert not refusal.value.verdict.ok
    with pytest.raises(Refused, match="the tests fail"):
        memory.add("f() { echo 1; }", "Two", language="sh", tests='[ "$(f)" = 2 ]', pool=pool)
    assert not memory.path.exists()


@pytest.mark.parametrize(
    "given",
    [
        {"code": f"key = '{TOKEN}'"},
        {"code": "password = 'hunter2hunter'"},
        {"description": f"Log in with {TOKEN}"},
        {"tags": [TOKEN]},
        {"examples": [((TOKEN,), 1)]},
        {"tests": f"assert f('{TOKEN}')"},
    ],
)
def test_a_secret_is_refused_wherever_it_is(memory, pool, given):
    with pytest.raises(Refused, match="read it from a variable") as refusal:
        memory.add(**{"code": "def f(x): return 1", "description": "One", **given}, pool=pool)
    assert TOKEN not in repr(refusal.value)
    assert not memory.path.exists()


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"description": " "}, "say what the code does"),
        ({"code": "#" * 100_001}, "over the limit"),
        ({"language": "rust"}, "use python, deno, bash or sql"),
        ({"tags": ["a\nb"]}, "is not a tag"),
        ({"function": "other"}, "has no function"),
        ({"examples": [((object(),), 1)]}, "cannot be stored"),
    ],
)
def test_bad_input_is_refused(memory, pool, given, why):
    with pytest.raises(InvalidRequest, match=why):
        memory.add(**{"code": "def f(x): return 1", "description": "One", **given}, pool=pool)


def test_search_by_words(shelf):
    assert ids(shelf.search("parsing a date with pandas")) == [2, 1, 5]
    assert ids(shelf.search("unique item")) == ids(shelf.search("unique_items")) == [3]
    assert ids(shelf.search("http headers")) == [5]
    assert ids(shelf.search("CAFE")) == ids(shelf.search("大小")) == [4]
    assert ids(shelf.search("parse", tags=["Time", "tables"])) == [2]
    assert ids(shelf.search("parse items", language="TypeScript")) == [3]
    assert ids(shelf.search({"parse dates": 1, "pandas": -0.5}, limit=1)) == [1]
    assert ids(shelf.search({"parse dates": 1, "library": -0.5}, limit=1)) == [2]
    whole, part = (shelf.search(query)[0].score for query in ("repeated", "repeated giraffes"))
    assert 0 < part < 0.6 < whole <= 1


@pytest.mark.parametrize(
    "query", ['"repeated', "NOT repeated", "code:repeated*", "NEAR(repeated", "-repeated\0\ud800'; --"]
)  # fmt: skip
def test_syntax_in_a_query_is_text(shelf, query):
    assert ids(shelf.search(query)) == [3]


@pytest.mark.parametrize("query", ["", None, {}, {"a": -1}, {"a": math.nan}, {"a": "1"}, "a" * 10_001], ids=lambda q: repr(q)[:20])  # fmt: skip
def test_a_bad_query_is_refused(memory, query):
    with pytest.raises(InvalidRequest, match=r"query|weight"):
        memory.search(query)


def test_looking_makes_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    memory = Memory()
    assert memory.path == tmp_path / "kpool" / "snippets.db"
    assert memory.list() == memory.search("x") == memory.search("?", meaning=True) == []
    with pytest.raises(InvalidRequest, match="no snippet 1"):
        memory.forget(1)
    assert not list(tmp_path.iterdir())


def test_uses_and_age_decide_rank_and_eviction(tmp_path, caplog):
    memory = Memory(tmp_path / "snippets.db", capacity=3)
    for number in "123":
        put(memory, "Sort a list", number)
    memory.used(1)
    assert ids(memory.search("sort")) == ids(memory.list()) == [1, 3, 2]
    for _ in range(3):
        memory.used(3)
    sql(memory.path, "UPDATE snippets SET last_used = last_used - 360 * 24 * 3600 WHERE id = 3")
    assert ids(memory.search("sort")) == [1, 2, 3]
    assert memory.list()[-1].strength == pytest.approx(3 / 16, rel=0.01)

    assert ids(put(memory, "New").evicted) == [3]
    assert "snippet 3 was forgotten: Sort a list" in caplog.text
    for id in (2, 2, 4, 4):
        memory.used(id)
    assert ids(put(memory, "Newer, and the weakest").evicted) == [1]
    assert ids(memory.search("sort")) == [2]


def test_an_id_is_not_given_again(shelf):
    assert shelf.forget(5).description == "Read a reply"
    assert shelf.search("reply") == []
    assert put(shelf, "Another").id == 6


def test_version_one_of_the_format_is_read_and_written(tmp_path):
    memory = Memory(tmp_path / "snippets.db")
    sql(memory.path, SAMPLE.read_text())
    [day], [tax] = memory.search("parse day"), memory.search("prices", tags=["money"])
    assert day.examples == (Example(("2024-02-29",), datetime.date(2024, 2, 29)),)
    assert (day.function, day.uses, day.verdict.verified) == ("parseDay", 1, True)
    assert (tax.language, tax.verdict.ran, tax.verdict.verified) == ("sql", True, False)
    assert put(memory, "Tax", tax.code, "sql").id == tax.id


def test_a_migration_is_made_whole_or_not_at_all(shelf, monkeypatch):
    first, step = snippets.MIGRATIONS, "ALTER TABLE snippets ADD COLUMN more"
    before = shelf.path.read_bytes()
    monkeypatch.setitem(vars(snippets.FORMAT), "migrations", [*first, (step, "nonsense")])
    with pytest.raises(KernelPoolError):
        shelf.list()
    assert shelf.path.read_bytes() == before
    monkeypatch.setitem(vars(snippets.FORMAT), "migrations", [*first, (step,)])
    assert len(shelf.list()) == len(SHELF)
    assert rows(shelf.path, "PRAGMA user_version") == [(len(first) + 1,)]


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE snippets (id); PRAGMA user_version = 1")


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 99"), "version 99 .* upgrade"),
        (foreign, "not kpool's snippet memory"),
        (lambda path: path.write_text("notes\n" * 100), "not kpool's snippet memory"),
        (lambda path: path.write_text("\n"), "not kpool's snippet memory"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (lambda path: sql(path, "UPDATE snippets SET claim = '{'"), "is damaged"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_untouched(memory, spoil, why):
    put(memory, "One")
    spoil(memory.path)
    before, other = memory.path.read_bytes(), Memory(memory.path)
    for act in (other.list, lambda: other.search("one"), lambda: other.forget(1), lambda: put(other, "One")):  # fmt: skip
        with pytest.raises(InvalidRequest, match=why):
            act()
    assert memory.path.read_bytes() == before
    assert list(memory.path.parent.iterdir()) == [memory.path]


WRITER = """
import sys
from kernel_pool_extensions.memory import Memory, entries
from kernel_pool_extensions.verifier import Claim, Verdict
memory = Memory(sys.argv[1])
print(flush=True)
for number in range(15):
    memory._store(entries.Entry(f"-{number}", "python", "Theirs", (), Claim()), Verdict())
    memory.used(1)
"""


def test_two_processes_at_once_lose_nothing(memory):
    with subprocess.Popen([sys.executable, "-c", WRITER, memory.path], stdout=subprocess.PIPE) as other:  # fmt: skip
        other.stdout.readline()
        for number in range(15):
            put(memory, "Ours", str(number))
            memory.used(1)
    assert other.returncode == 0
    assert len(memory.search("ours theirs", limit=99)) == 30
    assert sum(each.uses for each in memory.list()) == 30


@pytest.fixture(scope="module")
def meaning():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(MODELS)))
        from kernel_pool_extensions.memory import meaning

        try:
            meaning.model(None)
        except KernelPoolError as error:
            missing(str(error))
        return meaning


def test_search_by_meaning(shelf, meaning):
    def best(query, **filters):
        return shelf.search(query, meaning=True, **filters)[0].id

    for query, wanted in [("eliminate duplicates", 3), ("directory disk usage", 4)]:
        assert (shelf.search(query), best(query)) == ([], wanted)
    assert best("parse dates") == 1
    assert best({"parse dates": 1, "pandas": 1}) == 2
    assert best({"parse dates": 1, "standard library": -1}) == 2
    assert best("calendar", tags=["tables"]) == 2


def test_vectors_are_kept_until_the_snippet_or_the_model_changes(shelf, meaning, monkeypatch):
    embedded, vector = [], meaning.Model.vector
    monkeypatch.setattr(meaning.Model, "vector", lambda *a: embedded.append(a[1]) or vector(*a))

    def cost():
        embedded.clear()
        shelf.search("anything", meaning=True)
        return len(embedded) - 1

    assert (cost(), cost()) == (len(SHELF), 0)
    [(name,)] = rows(shelf.path, "SELECT DISTINCT model FROM vectors")
    assert name.startswith("Xenova/all-MiniLM-L6-v2@")
    put(shelf, "Described anew", *SHELF[0][1:])
    shelf.forget(2)
    assert len(rows(shelf.path, "SELECT * FROM vectors")) == len(SHELF) - 2
    assert cost() == 1
    sql(shelf.path, "UPDATE vectors SET model = 'another'")
    assert cost() == len(SHELF) - 1


def test_a_model_in_a_folder(shelf, meaning, tmp_path):
    memory = Memory(shelf.path, embeddings=tmp_path)
    with pytest.raises(InvalidRequest, match="holds no model"):
        memory.search("x", meaning=True)
    (tmp_path / "tokenizer.json").symlink_to(meaning._downloaded("tokenizer.json"))
    (weights := tmp_path / "model.onnx").write_text("cut short")
    with pytest.raises(InvalidRequest, match="cannot be loaded"):
        memory.search("x", meaning=True)
    weights.unlink()
    weights.symlink_to(meaning._downloaded("onnx/model_quantized.onnx"))
    assert memory.search("eliminate duplicates", meaning=True)[0].id == 3


def test_the_command(memory, tmp_path, monkeypatch, capsys):
    def kpool(*words, status=0):
        assert main(["memory", *map(str, words)]) == status
        said = capsys.readouterr()
        return json.loads(said.out) if "--json" in words else said.out + said.err

    monkeypatch.setenv("KPOOL_SNIPPETS", str(memory.path))
    (script := tmp_path / "sum.sh").write_text("total() { echo $(($1 + $2)); } # \x1b]0;x\x07\n")
    said = kpool("add", "-f", script, "-d", "Sum \x1b[2Jthem", "--tag", "maths")
    assert "(bash, only run" in said and "nothing checked its results" in said
    wrong = kpool("add", "-f", script, "-d", "Sum", "--example", "[[2, 3], 6]", "--json", status=1)
    assert wrong["stored"] is None and not wrong["verdict"]["ok"]

    shown = kpool("search", "total", "--tag", "maths", "sums", "--blend", "pandas", "-0.5")
    assert "    total() { echo" in shown and "\x1b" not in shown + kpool("list")
    [found] = kpool("list", "-l", "sh", "--json")["snippets"]
    assert (found["code"], found["function"]) == (script.read_text(), "total")
    assert kpool("forget", found["id"], "--json")["forgotten"]["id"] == found["id"]
    assert "no snippet 1" in kpool("forget", 1, status=2)
    assert "is not JSON" in kpool("add", "1", "-d", "One", "--example", "[1,", status=2)
    assert kpool("search", "sum", "--json") == {"snippets": []}


def test_the_value_of_a_granted_secret_is_refused(memory, pool):
    policy = pool.policy.model_copy(update={"env": {"API_KEY": "plain words"}})
    with pytest.raises(Refused, match="a granted secret in the code"):
        memory.add("words = 'plain words'", "Words", policy=policy, pool=pool)


def test_nothing_is_forgotten_unless_a_capacity_is_given(memory, pool):
    memory.add("x = 1", "First", pool=pool)
    copy = """INSERT INTO snippets
    (digest, language, code, description, tags, claim, verdict, created, last_used)
    SELECT ?, language, code, description, tags, claim, verdict, 0, 0 FROM snippets LIMIT 1"""
    with contextlib.closing(sqlite3.connect(memory.path)) as connection, connection:
        connection.executemany(copy, [(str(n),) for n in range(10_000)])
    assert not memory.add("x = 2", "Second", pool=pool).evicted
