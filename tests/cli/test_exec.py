import json
import subprocess
import sys

import pytest

import kernel_pool as kp
from support import kpool, notebook


@pytest.mark.parametrize(
    ("language", "code", "shown"),
    [
        ("python", "print(input()); 6 * 7", "in\n42\n"),
        ("ts", "console.log(prompt()); 6 * 7", "in\n42\n"),
        ("sh", "cat; echo; echo 42", "in\n42\n"),
        ("sql", "SELECT 42 AS n", " n\n--\n42\n(1 row)\n"),
    ],
)
def test_each_language(language, code, shown):
    done = kpool("exec", "-l", language, code, "--stdin", "in")
    assert (done.returncode, done.stdout, done.stderr) == (0, shown, "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.quick
def test_a_file_names_its_language_in_any_spelling(tmp_path, encoding):
    (tmp_path / "a b.SH").write_bytes("x=é\r\necho $x\r\n".encode(encoding))
    assert kpool("exec", "-f", tmp_path / "a b.SH").stdout == "é\n"


@pytest.mark.quick
def test_code_from_standard_input():
    assert kpool("exec", "-", input="print('piped')").stdout == "piped\n"


def test_json_is_the_whole_result():
    done = kpool("exec", "--json", "print('a')\nopen('f', 'w')\n1 / 0")
    result = json.loads(done.stdout)
    assert done.returncode == 1 and set(result) == {"ok", *kp.Result.model_fields}
    assert (result["ok"], result["stdout"], result["files"]) == (False, "a\n", ["f"])
    assert kp.Result.model_validate(result).error.line == 3


def test_a_failure_goes_to_standard_error_and_exits_1():
    done = kpool("exec", "print('a'); 1 / 0")
    assert (done.returncode, done.stdout) == (1, "a\n") and "\x1b" not in done.stderr
    assert done.stderr.endswith("kpool: error at line 1: ZeroDivisionError: division by zero\n")
    assert kpool("exec", "while True: pass", "--timeout", "0.5").stderr.count("kpool: timeout") == 1


def test_only_colour_reaches_the_terminal():
    code = r"print('\x1b[31mred\x1b[0m \x1b]52;c;x\x07 \x1b[2J \x9b')"
    assert kpool("exec", code).stdout == "\x1b[31mred\x1b[0m \\x1b]52;c;x\\x07 \\x1b[2J \\x9b\n"
    assert not {"\x1b", "\x9b"} & set(kpool("exec", "--json", code).stdout)


def test_a_closed_pipe_ends_it_quietly():
    command = f"{sys.executable} -m kernel_pool exec -l sh yes | head -n 1"
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("y\n", "")


def test_languages_lists_names_and_aliases():
    assert "also javascript, js, typescript, ts" in kpool("languages").stdout
    names = [row["name"] for row in json.loads(kpool("languages", "--json").stdout)]
    assert names[:5] == ["python", "deno", "bash", "sql", "ipykernel"]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "kernel_pool", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "exec" in done.stdout and "argparse" in done.stderr
    assert "pydantic" not in done.stderr and "asyncio" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name a command"),
        ("exec", "--help"),
        ("exec 1 -f x", "not allowed with"),
        ("exec 1 -l cobol", "unknown language 'cobol'; use python"),
        ("exec -f missing.py", "cannot read missing.py"),
        ("exec -f a.ipynb", "use `kpool run a.ipynb`"),
        ("exec 1 --timeout -1", "--timeout cannot be '-1': it should be greater than 0"),
        ("exec 1 --memory lots", "--memory cannot be 'lots'"),
        ("exec 1 --max-output 1e9", "less than or equal to 256"),
        ("exec 1 --sandbox jail", "use auto, bubblewrap, process, docker, none"),
        ("exec 1 --read missing", "missing does not exist; create it or correct --read"),
        ("exec 1 --workdir a.ipynb", "is not a folder"),
        ("exec 1 --env =x", "write NAME or NAME=VALUE"),
        ("exec 1 --python /bin/ls", "no Python interpreter at /bin/ls"),
        ("run a.ipynb -o a.ipynb/out", "not a writable folder"),
        ("run missing.ipynb", "missing.ipynb does not exist"),
        ("run empty", "no notebook found"),
        ("run a.ipynb -j 0", "-j cannot be 0"),
        ("run a.ipynb -k cobol", "unknown language"),
        ("run a.ipynb --python missing/python", "no Python interpreter"),
        ("run a.ipynb -o . ", "use --inplace"),
        ("run a.ipynb -o out --inplace", "not allowed with"),
    ],
)
def test_a_bad_call_is_one_line_and_exit_2(tmp_path, arguments, words):
    (tmp_path / "empty").mkdir()
    notebook(tmp_path / "a.ipynb", "1")
    done = kpool(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr
