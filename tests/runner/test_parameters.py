import base64
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_pool.cli.parser import parse
from kernel_pool.errors import InvalidRequest
from kernel_pool.runner.parameters import binding, defaults, values
from kernel_pool.runner.parameters.values import Plain, typed
from kernel_pool.runner.secrets import Secrets
from support import LANGUAGES, cell, kpool, notebook, printed, run_json, saved, succeeds

DEFAULTS = {
    "python": "zip = '0'  # a code\nversion: str = None\nquick, n = True, 1\nfiles = !true\nrate = 0.5\nids = [\n 'a']",
    "deno": "const zip = '0', version: string = `3`; // let x = 1\nlet quick = true\nvar n = 1;\nconst rate =\n 0.5\nconst ids: Array<string> = [\n 'a']",
    "bash": "zip='0' # x=1\nexport version=3.9\nquick=true; n=1\nrate=0.5\nids=(a\n b)",
    "sql": "-- ; a 'note\nSET VARIABLE zip = '0;'; set variable VERSION to '3';\nSET VARIABLE quick = TRUE; SET VARIABLE n = 1;\nSET VARIABLE rate = 0.5; SET VARIABLE ids = ['a']",
}  # fmt: skip
SHOW = {
    "python": "import json; print(json.dumps([zip, version, quick, n, rate, ids]))",
    "deno": "console.log(JSON.stringify([zip, version, quick, n, rate, ids]))",
    "bash": 'echo "[\\"$zip\\", \\"$version\\", $quick, $n, $rate, [\\"${ids[0]}\\", \\"${ids[1]}\\"]]"',
    "sql": "COPY (SELECT json_array(getvariable('zip'), getvariable('version'), getvariable('quick'), getvariable('n'), getvariable('rate'), getvariable('ids'))) TO '/dev/stdout' (HEADER false, QUOTE '')",
}  # fmt: skip


@pytest.mark.quick
def test_a_value_takes_the_type_of_its_default_in_each_language(tmp_path):
    for language in LANGUAGES:
        cells = cell(DEFAULTS[language], "parameters"), SHOW[language]
        notebook(tmp_path / f"{language}.ipynb", *cells, kernel=language, language=language)
    (tmp_path / "p.yaml").write_text("version: 3.10\nn: 1\nids: [01, no]\nrate: 2\n")
    flags = ["-f", "p.yaml", "-p", "zip", "01234", "-p", "quick", "False", "-p", "n", "-1e3"]
    for _ in range(2):  # the second run replaces the first one's cell
        done = kpool("run", ".", *flags, "--inplace", cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    for language in LANGUAGES:
        path = tmp_path / f"{language}.ipynb"
        assert json.loads(printed(path)) == ["01234", "3.10", False, -1000, 2, ["01", "no"]]
        assert [each.metadata.get("tags") for each in saved(path).cells][1] == [
            "injected-parameters"
        ]
    assert "2.0" in printed(tmp_path / "python.ipynb")


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_text_becomes_code(pool, language):
    ask = {"bash": 'printf %s "$v" | base64 -w0', "sql": "SELECT getvariable('v')"}.get(
        language, "v"
    )
    pieces = st.sampled_from([*"'\"`\\$(){};#%!\n\r\t é😀\u2028", "--", "${x}", "$(exit)", "\\x41"])

    @settings(max_examples=20)
    @given(st.lists(pieces, max_size=12).map("".join))
    def check(text):
        succeeds(session, binding.assignments({"v": text}, {}, language))
        result = succeeds(session, ask)
        if language == "bash":
            assert base64.b64decode(result.stdout).decode() == text
        else:
            assert result.value == ([{"getvariable('v')": text}] if language == "sql" else text)

    with pool.session(language) as session:
        check()
        with pytest.raises(InvalidRequest, match="variable's name"):
            binding.assignments({"v = 1; w": 1}, {}, language)


@pytest.mark.parametrize(
    ("dialect", "source", "text", "code"),
    [
        ("python", "v = None", "3.10", 'v = "3.10"'),
        ("python", "v = None", "3.1", "v = 3.1"),
        ("python", "v = 60 * 60", "1e3", "v = 1000"),
        ("python", "v: int | None = None", "007", "v = 7"),
        ("python", "v: float = 1", "inf", "v = float('inf')"),
        ("python", "v = 1", "None", "v = None"),
        ("python", "v = ''", "None", 'v = "None"'),
        ("python", "v = Path('a')", "12", 'v = Path("12")'),
        ("python", "v = (1, 2)", "[3]", "v = tuple([3])"),
        ("python", "v = {}", "{a: 01, b: [1, null]}", 'v = {"a": "01", "b": [1, None]}'),
        ("python", "v = {'a': '3.9', 'b': True}", "{a: 3.11, b: no}", 'v = {"a": "3.11", "b": False}'),
        ("python", "v = {1: 'a'}", "{2: 3}", 'v = {2: "3"}'),
        ("python", "v: list[float] = []", "[0.50, 1]", "v = [0.5, 1.0]"),
        ("python", "v = os.environ.get('Z', '1')", "2", 'v = "2"'),
        ("python", "v = Path('a') / 'b'", "c", 'v = Path("c")'),
        ("python", "v = dt.date(2020, 1, 1)", "2024-05-06", 'v = dt.date.fromisoformat("2024-05-06")'),
        ("python", "v = {1}", "[3]", "v = set([3])"),
        ("python", "u = ''\rv = 0.5", "3", "v = 3.0"),
        ("deno", "const v = {a: '1', b: true}", "{a: 2, b: no}", 'const v = {"a": "2", "b": false};'),
        ("deno", "let v = {}", '{"__proto__": 1}', 'let v = {["__proto__"]: 1};'),
        ("sql", "SET VARIABLE v = DATE '2020-01-01'", "2021-02-03", "SET VARIABLE \"v\" = CAST('2021-02-03' AS DATE);"),
        ("python", "v = 1", "1.5", None),
        ("python", "v = True", "maybe", None),
        ("python", "v = []", "a", None),
        ("bash", "v=1", "a[$(id)]", None),
    ],
)  # fmt: skip
def test_typing(dialect, source, text, code):
    known = defaults.in_cell(source, dialect)
    if code is None:
        with pytest.raises(InvalidRequest, match=r"'v' must be .* like its default"):
            typed(Plain(text), known["v"])
    else:
        value = typed(Plain(text), known["v"])
        assert binding.assignments({"v": value}, known, dialect) == f"{code}\n"


@pytest.mark.parametrize(
    "data",
    [
        b"zip: 01234\nname: caf\xc3\xa9",
        "---\r\nzip: 01234 # a note\r\nname: 'café'\r\n".encode("utf-8-sig"),
        '{\n\t"zip": "01234",\n\t"name": "caf\\u00e9"\n}'.encode("utf-16"),
        "<<: {zip: !!str 01234, name: x}\nname: café".encode(),
    ],
)
def test_spellings_of_a_file(tmp_path, data):
    (tmp_path / "p").write_bytes(data)
    assert values.read_parameters(str(tmp_path / "p")) == {"zip": "01234", "name": "café"}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20))
BAD_FILES = {
    "twice": b"a: 1\na: 2",
    "no mapping": b"a=1\nb=2",
    "line 2": b"a: 1\n  b: 2",
    "has a tag": b"a: !!python/object/apply:os.getpid []",
    "100,000 values": BOMB.encode(),
    "32 levels": b"[" * 5000,
    "over 1 MB": b" " * 2_000_000,
    "not in UTF-8": b"a: caf\xe9",
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_refused(tmp_path, words):
    (tmp_path / "p").write_bytes(BAD_FILES[words])
    with pytest.raises(InvalidRequest, match=words):
        values.read_parameters(str(tmp_path / "p"))


@pytest.mark.parametrize("value", ["-p", "--"])
def test_a_value_that_looks_like_a_flag_is_only_a_value(value):
    given = parse(["run", "-p", "a", value, "x", "y", "-p", "b", "--z"])
    assert (given.parameter, given.paths) == ([["a", value], ["b", "--z"]], ["x", "y"])


def test_an_unknown_name_is_an_error_before_anything_runs(tmp_path):
    notebook(tmp_path / "a.ipynb", "open('ran', 'w')", cell("startDate = ''", "parameters"))
    notebook(tmp_path / "b.ipynb", "own = 1  # region", "print(own, given)")
    for name, words in (
        ("startdat", "did you mean 'startDate'?"),
        ("own", "use one of startDate"),
        ("region", "unknown"),
    ):
        done = kpool("run", ".", "-p", name, "1", cwd=tmp_path)
        assert done.returncode == 2 and words in done.stderr and not (tmp_path / "ran").exists()
    assert kpool("run", ".", "-p", "given", "--x", "--inplace", cwd=tmp_path).returncode == 0
    assert (
        printed(tmp_path / "b.ipynb") == "1 --x\n" and len(saved(tmp_path / "a.ipynb").cells) == 2
    )


def test_a_matrix_runs_every_combination(tmp_path):
    notebook(tmp_path / "a.ipynb", cell("n = 0; s = ''", "parameters"), "print(n, s)\n1 / n")
    notebook(tmp_path / "b.ipynb", "1")
    flags = ["--matrix", "n=0,1", "--matrix", 's=../x,"a,b"', "-o", "out"]
    code, reports = run_json(".", *flags, cwd=tmp_path)
    assert (code, len(reports), len(os.listdir(tmp_path / "out"))) == (1, 5, 5)
    assert printed(reports["a[n=1,s=../x]"]["saved_as"]) == "1 ../x\n"
    assert [(f["cell"], f["line"]) for f in reports["a[n=0,s=a,b]"]["failures"]] == [(2, 2)]


def test_the_parts_of_a_secret_are_masked(monkeypatch):
    monkeypatch.setenv("DB", "scheme://app:hunter%402@host/abcdefghijklmnopqrstuvwxyz")
    mask = Secrets(["DB"]).mask
    assert mask("password='hunter@2' app") == "password='***' app"
    for indent in range(6):
        assert mask(" " * indent + "abcdefghijklm\nnopqrstuvwxyz").strip() == "***\n***"
    assert mask("abcdefghijk") == "abcdefghijk"


def test_a_secret_reaches_the_cells_and_nothing_that_is_written(tmp_path):
    secret = "s3cr3t-'va<l&ue\\0123456789"
    project, out = tmp_path / "project", tmp_path / "out"
    check = (
        f"assert TOKEN == os.environ['TOKEN'] == bytes.fromhex('{secret.encode().hex()}').decode()"
    )
    leaks = [
        f"import base64, ipywidgets, os, sys, time, urllib.parse; {check}",
        "print(TOKEN[:4], end='', flush=True); print('x', file=sys.stderr, flush=True); time.sleep(0.05); print(TOKEN[4:])",
        "display({TOKEN: TOKEN.encode()}); display({'application/json': [TOKEN]}, raw=True)",
        "ipywidgets.Text(TOKEN)",
        "print(urllib.parse.quote(TOKEN), base64.b64encode(b'u:' + TOKEN.encode()), TOKEN[:15], TOKEN[-12:])",
        cell("raise KeyError(TOKEN)", "raises-exception"),
    ]
    notebook(project / "passes.ipynb", cell("TOKEN = ''", "parameters"), *leaks)
    notebook(project / "fails.ipynb", "raise OSError('x' * 990 + TOKEN)")
    notebook(project / "differs.ipynb", cell("print(TOKEN)", "nbval-check-output", outputs=""))
    notebook(project / "named.ipynb", "open(TOKEN, 'w')")
    notebook(project / "bash.ipynb", 'set -x; ls "$TOKEN"', kernel="bash")
    notebook(project / "deno.ipynb", cell("const TOKEN = ''", "parameters"), "TOKEN", kernel="deno")
    notebook(project / "sql.ipynb", "SELECT getvariable('TOKEN')", kernel="sql")
    files = {"--junit": "j.xml", "--report": "r.html", "--audit": "audit", "--cache-dir": "cache"}
    flags = [word for flag, name in files.items() for word in (flag, out / name)]
    out.mkdir()
    env = {"TOKEN": secret, "GITHUB_ACTIONS": "true"}
    done = kpool(
        "run",
        ".",
        "--secret",
        "TOKEN",
        "-vv",
        "--json",
        "-j1",
        "-o",
        out,
        *flags,
        cwd=project,
        env=env,
    )
    assert json.loads(done.stdout)["counts"]["passed"] == 4, done.stderr
    written = [path.read_text() for path in out.rglob("*") if path.is_file()]
    for text in (done.stdout, done.stderr, *written):
        assert not any(
            part in text
            for part in ("s3cr", "3456789\\n", "3t-", "ue\\01", "MDEyMzQ1", "AxMjM0NT", "wMTIzNDU")
        )
    assert all("***" in (out / f"{name}.ipynb").read_text() for name in ("deno", "sql", "bash"))
    assert "is not set" in kpool("run", ".", "--secret", "TOKEN", cwd=project).stderr


def test_a_deno_notebook_with_no_cell_for_them_takes_parameters_and_secrets(tmp_path):
    code = "console.log(`${n + 1} ${Deno.env.get('WORD').length}`)"
    notebook(tmp_path / "a.ipynb", code, kernel="deno")
    flags = "-p", "n", "2", "--secret", "WORD", "--inplace"
    assert run_json("a.ipynb", *flags, cwd=tmp_path, env={"WORD": "tweet-tweet"})[0] == 0
    assert printed(tmp_path / "a.ipynb") == "3 11\n"
