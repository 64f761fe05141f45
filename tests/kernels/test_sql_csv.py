"""A CSV file gives the clean file's result, or an error with the option that does."""

import gzip
import itertools

import pytest

import kernel_pool as kp
from support import PATIENCE, ROOT, succeeds

COMMENTED = "tag,n\na,1\n#b,2\nc,3\n# note\n"
DAYS = "tag,day\na,01/02/2024\nb,03/04/2024\n"
LONG = "tag,n\n" + "a,1\n" * 30_000
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("csv")


@pytest.fixture(scope="module")
def sql(pool, folder):
    policy = kp.Policy(sandbox="bubblewrap", timeout=PATIENCE, workdir=folder)
    with pool.session("sql", policy=policy) as session:
        yield session


@pytest.fixture
def save(folder):
    def write(content, ending="csv"):
        path = folder / f"f{next(NUMBERS)}.{ending}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path.name

    return write


def answer(session, query):
    return [*succeeds(session, query).value[0].values()]


def refusal(session, query):
    result = session.run(query)
    assert result.status == "error", result.text
    return result.message


CLEAN = "tag,n\né,9\nb,10\nc,100\n"


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        (CLEAN, "csv"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "csv"),
        (CLEAN.replace(",", ";"), "csv"),
        (CLEAN.replace(",", "\t"), "tsv"),
        (gzip.compress(CLEAN.encode(), mtime=0), "csv.gz"),
        ("Sales\n\n" + CLEAN, "csv"),
        ("sep=;\na;b;n\nx;y;9\nx;y;10\nx;y;100\n", "csv"),
        ("# made on Monday\n" + CLEAN, "csv"),
        (CLEAN.replace("\n", "\n\n"), "csv"),
        (',tag,n\n0,"a, b",9\n1,Total,10\n2,NA,100\n', "csv"),
        ("n,zip,id,code\n9,01234,12345678901234567891,A1\n10,99999,2,17\n100,,3,B2\n", "csv"),
        ("n,day,at\n9,01/02/2024,2024-01-02 10:00:00\n10,13/02/2024,\n100,,\n", "csv"),
    ],
    ids=range(12),
)
def test_a_file_with_one_meaning_is_read_with_no_noise(sql, save, content, ending):
    name = save(content, ending)
    result = succeeds(sql, f"FROM '{name}'")
    assert len(result.outputs) == 1 and not result.findings
    assert [row["n"] for row in result.value] == [9, 10, 100]


def test_text_alone_and_the_examples_data_are_clean(sql, save):
    assert answer(sql, f"SELECT * FROM '{save('name,city' + chr(10) + 'Al,Rome')}'") == [
        "Al",
        "Rome",
    ]
    for path in (ROOT / "notebooks" / "data").glob("*.csv"):
        count = len(path.read_text().splitlines()) - 1
        assert len(succeeds(sql, f"FROM '{save(path.read_bytes())}'").value) == count


# The file, a part of the error, the option that it names, and what a query then gives.
DOUBTFUL = {
    "comment": (COMMENTED, "follows a #", "comment = '#'", "sum(n)", 4),
    "title": ("Sales,\ntag,n\na,9\nb,10\n", "'Sales,'", "skip = 1", "max(n)", 10),
    "title-and-gap": ("Sales,,\n,,\nx,y,z\na,b,c\n", "'Sales,,'", "skip = 2", "max(z)", "c"),
    "title-with-comma": ("Sales, May\nx,y,n\na,b,9\n", "first 1 line", "skip = 1", "max(n)", 9),
    "full-title": ("Sales,May\ntag,n\na,9\n", "'Sales,May'", "skip = 1", "max(n)", 9),
    "sep-line": ("sep=;\ntag;n\na;9\nb;10\n", "'sep=;'", "skip = 1", "max(n)", 10),
    "day-or-month": (DAYS, "01/02/2024", "dateformat = '%m/%d/%Y'", "max(day)", "2024-03-04"),
    "short-year": ("d\n25/02/24\n", "the year", "dateformat = '%d/%m/%y'", "max(d)", "2024-02-25"),
    "timestamp": (
        "t\n01/02/2024 10:00:00\n",
        "the day",
        "timestampformat = '%m/%d/%Y %H:%M:%S'",
        "month(max(t))",
        1,
    ),
    "no-seconds": (
        "t\n13/02/2024 10:00\n",
        "would be text",
        "timestampformat = '%d/%m/%Y %H:%M'",
        "month(max(t))",
        2,
    ),
    "month-name": ("d\n1 Mar 2025\n", "text", "dateformat = '%d %b %Y'", "max(d)", "2025-03-01"),
    "decimal-comma": ("a;n\nx;3,5\ny;10\n", "'3,5'", "decimal_separator = ','", "max(n)", 10),
    "thousands": ('a,n\nx,"1,200"\ny,9\n', "'1,200'", "thousands = ','", "max(n)", 1200),
    "spaced": ("a,n\nx,1 200\ny,9\n", "'1 200'", "thousands = ' '", "max(n)", 1200),
    "both-marks": (
        "a;n\nx;1.200,5\ny;9\n",
        "'1.200,5'",
        "thousands = '.', decimal_separator = ','",
        "max(n)",
        1200.5,
    ),
    "point": (
        "a;n\nx;1.200\ny;9\n",
        "could mark thousands",
        "thousands = '.', decimal_separator = ','",
        "max(n)",
        1200,
    ),
    "missing": ("a,n\nx,9\ny,NA\nz,10\n", "'NA'", "nullstr = ['', 'NA']", "max(n)", 10),
    "slip": ("n\n9\n10\n8\nca. 7\n", "'ca. 7'", "nullstr = ['', 'ca. 7']", "max(n)", 10),
    "signed": ("a,n\nx,+10\ny,-9\n", "'+10'", "types = {'n': 'DOUBLE'}", "max(n)", 10),
    "letter-f": (
        "sex,n\nF,1\nF,2\n",
        "true or false",
        "types = {'sex': 'VARCHAR'}",
        "max(sex)",
        "F",
    ),
    "years": ("tag,2023\na,1\nb,2\n", "for data", "header = true", "count(*)", 2),
    "no-header": ("a,1\nb,2\n", "for data", "header = false", "count(*)", 2),
    "no-header-text": ("a,x\nb,y\na,z\n", "its values", "header = false", "count(*)", 3),
    "short-row": ("a,b,n\n1,2,3\n4,5\n6,7,8\n", "one column", "null_padding = true", "count(*)", 3),
    "apostrophes": ("a,n\n'tis,1\nb,2\ndogs',3\n", "apostrophes", "quote = '\"'", "count(*)", 3),
    "late-fraction": (LONG + "b,3.5\n", "rounded", "types = {'n': 'DOUBLE'}", "max(n)", 3.5),
    "late-zeros": (LONG + "b,007\n", "leading zero", "types = {'n': 'VARCHAR'}", "min(n)", "007"),
    "late-quotes": (LONG + '"b",1\n', "quotes would be kept", "quote = '\"'", "min(tag)", "a"),
    "late-numbers": (
        LONG.replace(",1", ",") + "b,9\nc,10\n",
        "first rows are empty",
        "sample_size = -1",
        "max(n)",
        10,
    ),
    "late-time": (
        LONG.replace(",1", ",2024-01-01") + "b,2024-01-01 10:00:00\n",
        "lose its time",
        "types = {'n': 'TIMESTAMP'}",
        "hour(max(n))",
        10,
    ),
    "late-zone": (
        LONG.replace(",1", ",2024-01-01 10:00:00") + "b,2024-01-01 11:00:00+02\n",
        "time zone",
        "types = {'n': 'TIMESTAMPTZ'}",
        "typeof(max(n))",
        "TIMESTAMP WITH TIME ZONE",
    ),
    "long-id": (
        "n\n1.5\n12345678901234567891\n",
        "last digits",
        "types = {'n': 'VARCHAR'}",
        "max(n)",
        "12345678901234567891",
    ),
    "utf-16": (CLEAN.encode("utf-16"), "encoding", "'utf-16'", "max(tag)", "é"),
    "cp1252": (CLEAN.encode("cp1252"), "encoding", "encoding = 'latin-1'", "max(tag)", "é"),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_file_fails_with_the_option_that_settles_it(sql, save, case):
    content, cause, option, selected, right = DOUBTFUL[case]
    name = save(content)
    message = refusal(sql, f"SELECT {selected} FROM '{name}'")
    assert cause in message and option in message
    option = option if "=" in option else f"encoding = {option}"
    assert answer(sql, f"SELECT {selected} FROM read_csv('{name}', {option})") == [right]


@pytest.mark.parametrize(
    ("content", "options", "count"),
    [
        (COMMENTED, "comment = '', ignore_errors = true", 3),
        ("tag,n\na,1\nb,2,x\n", "skip = 0, delim = ',', ignore_errors = true", 1),
        (COMMENTED, "comment = '', null_padding = true", 4),
        ("tag,n\na,1\nb,2\nTotal,3\n", "types = {'tag': 'VARCHAR'}", 3),
        ("tag,n\na,1\n,\n", "nullstr = ''", 2),
        ("tag,n\na,$9\nb,$10\n", "all_varchar = true", 2),
        (DAYS, "auto_detect = false, header = true, columns = {a: 'TEXT', b: 'TEXT'}", 2),
    ],
    ids=range(7),
)
def test_the_other_answer_settles_it_too(sql, save, content, options, count):
    name = save(content)
    assert "could be misread" in refusal(sql, f"FROM '{name}'")
    assert len(succeeds(sql, f"FROM read_csv('{name}', {options})").value) == count


@pytest.mark.parametrize(
    ("end", "condition"),
    [
        ("Total,119\n", "\"tag\" IS DISTINCT FROM 'Total'"),
        (",119\n", '"tag" IS NOT NULL'),
        (",\n,\n", '"tag" IS NOT NULL'),
        ("Source: the till,\n", '"n" IS NOT NULL'),
    ],
)
def test_rows_that_are_no_data_must_be_left_out(sql, save, end, condition):
    query = f"SELECT count(*), sum(n) FROM '{save(CLEAN + end)}'"
    assert f"WHERE {condition}" in refusal(sql, query)
    assert answer(sql, f"{query} WHERE {condition}") == [3, 119]


@pytest.mark.parametrize(("total", "below"), [(30_000, 0), (30_000, 5000), (35_000, 5000)])
def test_a_total_is_found_anywhere_in_a_long_file(sql, save, total, below):
    content = LONG + f"Total,{total}\n" + "b,1\n" * below
    for name in (save(content), save(gzip.compress(content.encode()), "csv.gz")):
        assert "total of the others" in refusal(sql, f"SELECT count(*) FROM '{name}'")
        succeeds(sql, f"FROM '{name}' LIMIT 5")
        query = f"SELECT sum(n) FROM '{name}' WHERE tag IS DISTINCT FROM 'Total'"
        assert answer(sql, query) == [30_000 + below]


def test_a_row_that_is_only_named_total_is_data(sql, save):
    name = save(LONG + "Total,7\n" + "b,1\n" * 5000)
    assert answer(sql, f"SELECT sum(n) FROM '{name}'") == [35_007]


def test_a_query_that_avoids_or_converts_the_column_runs(sql, save):
    name = save("tag,price,day\na,$9,01/02/2024\nb,$10,03/04/2024\n")
    assert answer(sql, f"SELECT count(*), max(tag) FROM '{name}'") == [2, "b"]
    assert answer(sql, f"SELECT max(replace(price, '$', '')::INT) FROM '{name}'") == [10]
    assert "replace()" in refusal(sql, f"SELECT max(price) FROM '{name}'")
    assert answer(sql, f"SELECT sum(column1) FROM '{save('a,1' + chr(10) + 'b,2')}'") == [3]


@pytest.mark.parametrize(
    "code",
    [
        "FROM NAME",
        'FROM "NAME"',
        "DESCRIBE 'NAME'",
        "SUMMARIZE 'NAME'",
        "FROM read_csv_auto('NAME', header = true) LIMIT 1",
        "FROM read_csv(['NAME', 'NAME'], header := true)",
        "FROM read_csv('NAME' || '*')",
        "SET VARIABLE f = 'NAME'; FROM read_csv(getvariable('f'))",
        "FROM query_table('NAME')",
        "FROM query('FROM ''NAME''')",
        "WITH t AS (FROM 'NAME') SELECT (SELECT max(day) FROM t)",
        "CREATE OR REPLACE TABLE t AS /* é */ SELECT day FROM 'NAME' WITH DATA",
        "CREATE OR REPLACE TABLE t AS PIVOT 'NAME' ON tag USING max(day)",
        "CREATE OR REPLACE VIEW v AS FROM 'NAME'",
        "CREATE OR REPLACE MACRO m(p) AS TABLE FROM read_csv(p); FROM m('NAME')",
        "PREPARE p AS FROM read_csv($1); EXECUTE p('NAME')",
        "SET VARIABLE v = (SELECT max(day) FROM 'NAME')",
        "INSERT INTO days FROM 'NAME' RETURNING *",
        "UPDATE days SET day = f.day FROM 'NAME' f WHERE f.tag = days.tag",
        "MERGE INTO days USING 'NAME' f ON f.tag = days.tag WHEN NOT MATCHED THEN INSERT",
        "COPY (FROM 'NAME') TO 'out.parquet'",
        "COPY days FROM 'NAME'",
        "COPY main.days (tag, day) FROM NAME (FORMAT csv, HEADER, DELIMITER ',')",
        "COPY days FROM 'NAME' WITH CSV HEADER DELIMITER AS ','",
        "CALL read_csv('NAME')",
    ],
)
def test_a_file_is_checked_however_it_is_named(sql, save, code):
    succeeds(sql, "CREATE OR REPLACE TABLE days (tag TEXT, day DATE)")
    assert "dateformat" in refusal(sql, code.replace("NAME", save(DAYS)))
    succeeds(sql, code.replace("NAME", save("tag,day\na,2024-02-01\n")))


def test_long_and_deep_statements_run(sql, save):
    rows = ", ".join(f"('{'é' * 700}.csv')" for _ in range(9))
    succeeds(sql, f"CREATE TABLE files (name TEXT); INSERT INTO files VALUES {rows}")
    succeeds(sql, f"INSERT INTO files VALUES ('{'a' * 3000}')")
    assert answer(sql, f"SELECT {' + '.join(['n'] * 400)} FROM '{save(CLEAN)}' LIMIT 1") == [3600]


def test_copy_takes_its_own_options(sql, save):
    succeeds(sql, "CREATE OR REPLACE TABLE days (tag TEXT, day DATE)")
    succeeds(sql, f"COPY days FROM '{save(DAYS)}' (HEADER, DATEFORMAT '%m/%d/%Y')")
    succeeds(sql, f"COPY days FROM '{save('c,2020-01-01')}'")
    succeeds(sql, "COPY days TO 'days.parquet'; COPY days FROM 'days.parquet'")
    assert answer(sql, "SELECT count(*), max(day) FROM days") == [6, "2024-03-04"]
    succeeds(sql, "CREATE OR REPLACE TABLE words (first TEXT, second TEXT)")
    code = f"COPY words FROM '{save('a,b' + chr(10) + 'c,d')}'"
    assert "header = false" in refusal(sql, code)
    assert answer(sql, f"{code} (HEADER false); SELECT count(*) FROM words") == [2]


def test_a_view_s_file_is_checked_again_when_it_changes(sql, save, folder):
    name = save(CLEAN)
    succeeds(sql, f"CREATE VIEW inner_ AS FROM '{name}'; CREATE VIEW outer_ AS FROM inner_")
    assert answer(sql, "SELECT sum(n) FROM outer_") == [119]
    (folder / name).write_text(COMMENTED)
    assert "comment" in refusal(sql, "SELECT sum(n) FROM outer_")
    assert answer(sql, "SELECT 1 AS outer_, 'inner_'") == [1, "inner_"]


def test_every_file_of_a_pattern_is_checked(sql, folder):
    (folder / "parts").mkdir()
    (folder / "parts" / "1.csv").write_text(CLEAN)
    for content, option in ((COMMENTED, "comment"), ("tag,n,more\nd,1,x\n", "union_by_name")):
        (folder / "parts" / "2.csv").write_text(content)
        message = refusal(sql, "FROM 'parts/*.csv'")
        assert "parts/2.csv could be" in message and option in message
    query = "SELECT sum(n), max(more) FROM read_csv('parts/*.csv', union_by_name = true)"
    assert answer(sql, query) == [120, "x"]


def test_a_refusal_leaves_a_transaction_open_and_a_failed_one_can_end(sql, save):
    succeeds(sql, "BEGIN; CREATE TABLE kept AS SELECT 1; CREATE VIEW of_kept AS FROM kept")
    assert "dateformat" in refusal(sql, f"FROM '{save(DAYS)}'")
    assert answer(sql, "FROM of_kept") == [1]
    assert "No files found" in refusal(sql, "FROM 'absent.csv'")
    succeeds(sql, "ROLLBACK")
