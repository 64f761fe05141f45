"""A result's images, HTML, tables and text for a model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kernel_pool as kp
from kernel_pool.formats.html_tables import MAX_CELLS, tables_in
from support import succeeds, tool_python


@pytest.fixture
def sandbox():
    return "bubblewrap"


def test_images_and_html(python):
    code = "import matplotlib.pyplot as plt; from IPython.display import *\n"
    code += "plt.plot([1]); plt.show(); display(SVG('<svg/>'), HTML('<b>a</b>'))\n"
    result = succeeds(python, code + "display({'image/png': 'bm90IG9uZQ=='}, raw=True)")
    plot, drawing = result.images
    assert (plot.mime, plot.data[:4]) == ("image/png", b"\x89PNG")
    assert drawing == kp.Image("image/svg+xml", b"<svg/>")
    assert (result.html, result.tables) == (["<b>a</b>"], [])
    assert result.for_model().startswith("[image 1]\n")


def test_tables_of_pandas(python):
    succeeds(python, "import pandas as pd; df = pd.DataFrame({'k': [*'aab'], 'x': [1, 2, '<']})")
    rows = [["0", "a", "1"], ["1", "a", "2"], ["2", "b", "<"]]
    for code in ("df", "df.style.format(escape='html')"):
        assert succeeds(python, code).tables == [kp.Table(["", "k", "x"], rows, False)]
    [grouped] = succeeds(python, "df.assign(n=1).groupby(['k', 'x']).agg(['min', 'max'])").tables
    assert grouped.columns == ["k", "x", "n min", "n max"]
    assert [row[:2] for row in grouped.rows] == [["a", "1"], ["a", "2"], ["b", "<"]]
    for code in ("pd.DataFrame(range(100))", "pd.DataFrame([range(100)])", "df.k.to_frame() * 99"):
        assert succeeds(python, code).tables[0].is_cut


def test_tables_of_polars_and_sql(open_session):
    polars, sql = open_session(python=tool_python("libraries")), open_session("sql")
    frame, query = "import polars; polars.DataFrame({{'n': range({})}})", "FROM range({}) AS t(n)"
    for session, code in ((polars, frame), (sql, query)):
        assert succeeds(session, code.format(2)).tables == [kp.Table(["n"], [["0"], ["1"]], False)]
        assert succeeds(session, code.format(200)).tables[0].is_cut


@pytest.mark.quick
def test_spans_cannot_make_a_table_huge():
    html = "<table><tr>" + "<td colspan=60000 rowspan=60000>a" * 100 + "<tr><td>b" * 1000
    [table] = tables_in(html)
    assert table.is_cut and sum(map(len, table.rows)) <= MAX_CELLS


TAGS = ["<table>", "</table>", "<thead>", "</thead>", "<tr>", "<th>", "<td rowspan=2>", "</td>"]


@pytest.mark.quick
@given(st.lists(st.sampled_from([*TAGS, "<td colspan='2'>", "a", "<![", "<!x", "&"]), max_size=20))
def test_any_html_gives_rectangular_tables(parts):
    for table in tables_in("".join(parts)):
        assert all(len(row) == len(table.columns) for row in table.rows)


def test_the_text_for_a_model(python):
    assert python.run("x = 1").for_model() == "[ok, with no output]"
    assert python.run("print('1%\\r\\x1b[31m2%'); 3").for_model() == "2%\n3"
    text = python.run("open('f', 'w'); print(*range(9999)); 1 / 0").for_model(1000)
    assert text.startswith("0 1 2") and "characters left out]" in text and len(text) <= 1000
    ending = "[error at line 1: ZeroDivisionError: division by zero]\n[files written: f]"
    assert text.endswith(ending)
    with pytest.raises(kp.InvalidRequest, match="200 characters or more"):
        python.run("1").for_model(10)


@pytest.mark.quick
@given(st.integers(200, 4000), st.integers(0, 5000), st.integers(0, 3000), st.integers(0, 30))
def test_the_text_keeps_its_limit_and_its_status(limit, printed, said, count):
    result = kp.Result(
        status="timeout",
        message="\x07" * said,
        outputs=[{"output_type": "stream", "name": "stdout", "text": "a" * printed}],
        files=["f" * 99] * count,
        findings=[kp.Finding(rule="r", message="m" * 99)] * count,
        sandbox=kp.SandboxInfo(name="none"),
    )
    text = result.for_model(limit)
    assert len(text) <= limit and "[timeout: " in text and "\x07" not in text
