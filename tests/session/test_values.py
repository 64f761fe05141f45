import datetime as dt
import decimal
import math
import os
import pickle
import zoneinfo

import numpy
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernel_pool as kp
from kernel_pool.inside.exchange.value_file import ValueFile
from kernel_pool.inside.protocol import Done, SetValues
from support import LANGUAGES, succeeds

HOSTILE = "'\"`touch ran`$(touch ran)${x}\\'); DROP TABLE t; --\n\r\t%s{0}\u2028é😀"
PLAIN = [
    *(None, True, 0, -7, 2**53 + 1, -(10**50), 1.5, 1e300, math.inf, "", "007", HOSTILE),
    *(b"", bytes(range(256)), dt.date(2024, 2, 29), dt.datetime(2024, 2, 29, 1, 2, 3, 456789)),
    dt.datetime(2024, 7, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    *(dt.time(1, 2, 3), dt.timedelta(days=-1, microseconds=5), [], {}, [1, "a", None, [2.5]]),
    {"a": {"b": [b"\0", 2**70]}, HOSTILE: HOSTILE, "$": "bytes", "__proto__": 1},
    [{"id": 1, "name": "a"}, {"id": 2, "name": None}],
]
FUNCTIONS = {
    "python": "def join(a, b): return f'{a}|{b}'\ndef fail(): raise ValueError('no')",
    "deno": "const join = async (a, b) => `${a}|${b}`; function fail() { throw new Error('no') }",
    "bash": 'join() { echo "$1|$2"; }; fail() { return 3; }',
    "sql": "CREATE MACRO \"join\"(a, b) AS a || '|' || b; CREATE MACRO fail() AS error('no')",
}


@pytest.fixture
def sandbox():
    """Nothing here depends on the sandbox. tests/guarantees has what does."""
    return "bubblewrap"


@pytest.fixture(scope="module", params=LANGUAGES)
def each(request, pool):
    with pool.session(request.param) as session:
        succeeds(session, FUNCTIONS[request.param])
        yield session


def table():
    return pandas.DataFrame(
        {
            "id": [1, 2**60 + 1],
            "price": [1.5, math.nan],
            HOSTILE: [HOSTILE, "b"],
            "at": pandas.to_datetime(["2024-01-02 03:04:05", "2025-01-01 00:00:00"]).as_unit("us"),
            "raw": [b"\0", b"\xff"],
        }
    )


@pytest.mark.quick
def test_plain_data_comes_back_intact(each):
    for value in PLAIN:
        each.set("v", value)
        found = each.get("v")
        assert found == value and type(found) is type(value)
    each.set("v", [math.nan])
    assert math.isnan(each.get("v")[0])
    with pytest.raises(kp.InvalidRequest, match="No such file"):
        each.download("ran")


@pytest.mark.quick
def test_calls(each):
    assert each.call("join", HOSTILE, 2**70) == f"{HOSTILE}|{2**70}"
    with pytest.raises(kp.CallFailed, match=r"^fail: ") as caught:
        each.call("fail")
    assert caught.value.result.status == "error"
    with pytest.raises(kp.InvalidRequest, match="no function"):
        each.call("absent")
    assert len(each.to_notebook().cells) == 1


def test_a_name_is_never_code(each):
    with pytest.raises(kp.InvalidRequest, match=r"no .*variable named 'absent'"):
        each.get("absent")
    for name in ["", 1, "a\0"] + ["a b", "x;y", "a[$(id)]", "x\n", "1a"] * (each.language != "sql"):
        for attempt in (each.get, each.call, lambda name: each.set(name, 1)):
            with pytest.raises(kp.InvalidRequest, match="name"):
                attempt(name)
    if each.language == "sql":
        each.set(HOSTILE, 1)
        assert each.get(HOSTILE) == 1


def test_what_cannot_travel_is_refused_before_anything_is_set(each):
    each.set("kept", 1)
    circle = []
    circle.append(circle)
    for value, why in ((object(), "neither plain data"), ([print], "neither"), (circle, "itself")):
        with pytest.raises(kp.InvalidRequest, match=why):
            each.set("kept", value)
    assert each.get("kept") == 1


def test_a_table_comes_back_as_one(each):
    each.set("t", table())
    pandas.testing.assert_frame_equal(each.get("t"), table())


@pytest.mark.parametrize(
    ("language", "code", "made"),
    [
        ("python", "out = [n + 1, raw + b'!', day.year, text]", [2**64 + 1, b"a!", 2024, HOSTILE]),
        (
            "deno",
            "const out = [n + 1n, new Uint8Array([...raw, 33]), day.getUTCFullYear(), text]",
            [2**64 + 1, b"a!", 2024, HOSTILE],
        ),
        (
            "bash",
            'out=("$n" "$(base64 -d <<< "$raw")" "$day" "$text")',
            [str(2**64), "a", "2024-02-29", HOSTILE],
        ),
        (
            "sql",
            "SET VARIABLE out = {n: getvariable('n') + 1, raw: getvariable('raw') || '!'::BLOB, "
            "year: year(getvariable('day')), text: getvariable('text')}",
            {"n": 2**64 + 1, "raw": b"a!", "year": 2024, "text": HOSTILE},
        ),
    ],
    ids=LANGUAGES,
)
def test_cells_see_values_as_their_own_kinds(open_session, language, code, made):
    session = open_session(language)
    for name, value in {
        "n": 2**64,
        "raw": b"a",
        "day": dt.date(2024, 2, 29),
        "text": HOSTILE,
    }.items():
        session.set(name, value)
    succeeds(session, code)
    assert session.get("out") == made


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "print(a + b)"), ("bash", "echo $((a + b))"), ("deno", "console.log(a + b)")],
)
def test_execute_takes_variables(language, code):
    assert kp.execute(code, language, variables={"a": 40, "b": 2}).stdout == "42\n"


def test_execute_takes_a_table_for_sql():
    variables = {"t": [{"n": 40}], "b": 2}
    assert "42" in kp.execute("SELECT n + getvariable('b') FROM t", "sql", variables=variables).text


def test_python_keeps_its_own_kinds(python):
    frame = table().set_index("id").astype({HOSTILE: "category"})
    value = {
        "plain": [(1, 2), {3}, {4: 5}, 1j, decimal.Decimal("1.10"), -0.0, "\ud800"],
        "array": numpy.arange(6, dtype="u1").reshape(2, 3).T,
        "frame": frame,
        "series": frame.price,
    }
    python.set("v", value)
    found = python.get("v")
    assert repr(found["plain"]) == repr(value["plain"])
    numpy.testing.assert_array_equal(found["array"], value["array"], strict=True)
    pandas.testing.assert_frame_equal(found["frame"], frame)
    pandas.testing.assert_series_equal(found["series"], frame.price)


def test_awkward_columns_and_labels_keep_their_meaning(open_session):
    frame = pandas.DataFrame(
        {
            "wait": pandas.to_timedelta([90, None], unit="m"),
            "id": pandas.array([2**60 + 1, None], "Int64"),
            "month": pandas.period_range("2024-01", periods=2, freq="M"),
            "band": pandas.cut([1, 9], [0, 5, 10]),
            "extra": [{"id": 2**60 + 1}, {"b": 2}],
        },
        index=["first", "second"],
    )
    first = [dt.timedelta(minutes=90), 2**60 + 1, "2024-01", "(0, 5]", {"id": 2**60 + 1}]
    python, deno, sql = map(open_session, ("python", "deno", "sql"))
    python.set("t", frame)
    assert python.get("t").loc["first"].tolist() == first
    deno.set("t", frame)
    assert deno.get("t").iloc[0].tolist() == ["first", *first]
    for columns in (["wait", "id"], ["id", "month"], ["band"]):
        sql.set("t", frame[columns])
        wanted = [first[frame.columns.get_loc(name)] for name in columns]
        assert sql.get("t").iloc[0].tolist() == ["first", *wanted]
    with pytest.raises(kp.InvalidRequest, match="set it by itself"):
        sql.set("t", {"inner": frame})


def test_nothing_is_lost_on_the_way_without_an_error(pool):
    years = pandas.Series([1, 2], index=[2023, 2024], name="n")
    with pool.session("deno") as deno, pool.session("sql") as sql:
        for each in (deno, sql):
            each.set("t", years)
            assert each.get("t").to_dict("list") == {"index": [2023, 2024], "n": [1, 2]}
        deno.set("price", decimal.Decimal("0.10"))
        for session, value, why in (
            (deno, pandas.DataFrame([[1, 2]], columns=["a", "a"]), "rename one"),
            (deno, decimal.Decimal("12345678901234567.89"), "convert it with str"),
            (sql, [{"n": 2**60 + 1}, {"n": 0.5}], "would lose digits"),
        ):
            with pytest.raises(kp.InvalidRequest, match=why):
                session.set("v", value)
        sql.set("t", [])
        assert not sql.run("FROM t").ok
        for kind in ("UBIGINT", "BIGNUM"):
            succeeds(sql, f"CREATE TABLE {kind}_ AS FROM unnest([{2**63 + 1}, NULL]::{kind}[])")
            assert int(sql.get(f"{kind}_").iloc[0, 0]) == 2**63 + 1
        succeeds(sql, f"CREATE TABLE lists AS SELECT [{2**60 + 1}, NULL]")
        assert sql.get("lists").iloc[0, 0] == [2**60 + 1, None]


def test_python_calls_take_keywords_dotted_names_and_coroutines(python):
    succeeds(
        python, "import asyncio, time\nasync def twice(*, n): return await asyncio.sleep(0, 2 * n)"
    )
    assert python.call("twice", n=4) == 8 and python.call("str.upper", "a") == "A"
    assert succeeds(python, "len(In)").value == 3


def test_a_call_has_the_limits_of_a_cell(open_session):
    session = open_session(timeout=1)
    succeeds(session, "import os, time", timeout=math.inf)
    for name, argument, status in (("time.sleep", 600, "timeout"), ("os._exit", 1, "crashed")):
        with pytest.raises(kp.CallFailed) as caught:
            session.call(name, argument)
        assert caught.value.result.status == status


def test_bash_evaluates_nothing_that_it_is_given(open_session):
    session = open_session("bash")
    succeeds(session, "declare -i number; declare -n link=number; export OUT=1; readonly fixed=1")
    for name in ("number", "link", "OUT"):
        session.set(name, "a[$(touch ran)]")
    session.set("map", {"$(touch ran)": "]", "@": "*"})
    assert succeeds(session, 'ls; printenv OUT; echo "${#map[@]}"').stdout == "a[$(touch ran)]\n2\n"
    for name, value, why in (("fixed", 2, "read-only"), ("PS4", "", "name"), ("x", "\0", "NUL")):
        with pytest.raises(kp.InvalidRequest, match=why):
            session.set(name, value)


def test_deno_replaces_variables_of_every_kind(open_session):
    session = open_session("deno")
    succeeds(session, "let a = 0; const b = 0; var c = 0")
    for name in "abcd":
        session.set(name, 1)
    assert succeeds(session, "a += 1; d += 1; a + b + c + d").value == 6


def test_the_host_runs_nothing_that_a_sandbox_sends(python, tmp_path):
    class Evil:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    python.set("x", 1)
    buffers = (pickle.dumps(Evil()),)
    forgeries = (
        '{"x": {"$": "pickle", "v": 0}}',
        '{"x": {"$": "array", "v": 0, "dtype": "|O", "shape": [1]}}',
        '{"x": {"$": "array", "v": 0, "dtype": "|u1", "shape": [1000000000000]}}',
        '{"x": {"$": "parquet", "v": 0}}',
        '{"x": {"$": "datetime", "v": "2024-01-01T00:00+00:00", "zone": "../../passwd"}}',
        '{"x": %s}' % ("[" * 100_000),
        '{"y": 1}',
    )
    for header, values in [
        *((Done(), values) for values in forgeries),
        (SetValues(["x"], unpickle=True), forgeries[0]),
    ]:
        forged = ValueFile(header, values.encode(), buffers).dump()
        store = (
            "[m for n, m in __import__('sys').modules.items() if n.endswith('.in_python')][0].STORE"
        )
        succeeds(python, f"{store}.serve = lambda path: open(path, 'wb').write({forged!r})")
        with pytest.raises(kp.InvalidRequest, match="cannot get 'x'"):
            python.get("x")
    assert not (tmp_path / "ran").exists()


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
LEAVES |= st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"]))
LEAVES |= st.dates() | st.datetimes()
NESTED = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab$"), inner), max_leaves=6
)


@settings(max_examples=25)
@given(value=NESTED)
def test_any_plain_data_comes_back_equal(each, value):
    each.set("anything", value)
    assert each.get("anything") == value
