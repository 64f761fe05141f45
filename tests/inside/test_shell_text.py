"""The checks that are put into a script change nothing, and see what `set -e` would."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_pool.inside.noticing.shell_text import Script, with_checks

SIMPLE = [
    *("true", "false", "echo $?", "x=$(false)", "x=1", "{ echo 'a; false\nb' # c; false\n}"),
    *('echo "$(echo "a;b") ${x:-"}"}" `echo ";"`', "echo a |\n cat", "true | false", "! true"),
    *(
        "echo $((1 + (2 > 1)))",
        "echo done fi \\\n }",
        "f",
        "echo a > /dev/null 2>&1",
        "false & wait",
    ),
    "{ cat <<E; cat <<-'F'\nfalse; $x\nE\n\t$(false\n\tF\n}",
]
COMPOUND = [
    *("{}; {}", "{}\n\n{}", "{} && {}", "{} ||\n{}", "if {}; then {}; fi", "{{ {}; }} | {{ {}; }}"),
    *("if false; then {}; else {}\nfi", "for i in a b; do {}; done; {}", "( {} ); {}"),
    *("case a in b) {};; (a|c) {}\n;; esac", "g() {{ {}; }}\n{}", "until true; do {}; done; {}"),
]  # fmt: skip
SCRIPTS = st.recursive(
    st.sampled_from(SIMPLE),
    lambda inner: st.builds(str.format, st.sampled_from(COMPOUND), inner, inner),
    max_leaves=5,
)


def run(text):
    done = subprocess.run(["sh"], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@given(SCRIPTS)
@settings(max_examples=200)
def test_a_checked_script_does_the_same_and_notes_what_stops_set_e(tmp_path_factory, body):
    log = tmp_path_factory.getbasetemp() / "failures"
    log.write_text("")
    text = f"f() {{ return 3; }}\n{body}\necho end $?"
    assert run(with_checks(Script(text), str(log))) == run(text)
    stops = "end" not in run(f"set -e\n{text}")[1]
    # A part of a pipeline that `set -e` stops does not stop the script.
    assert bool(log.read_text()) == stops or (not stops and "} | {" in body)


@given(st.text("ab \n;&|()<>'\"\\$`{}#=!", max_size=30))
def test_any_text_is_read_to_its_end(text):
    assert all(0 <= start <= end <= len(text) + 2 for start, end in Script(text).checked)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("echo $A ${B:-$C} \"${#D}\" '$E' \\$F $(echo $G) `echo $H` # $I", "ABCDGH"),
        ("A=$A; B=1; export C=2; read D; for E in $F; do echo $B $C $D $E; done", "AF"),
        ("cat <<END\n$A\nEND\ncat <<'END'\n$B\nEND\nprintenv C", "AC"),
    ],
)
def test_the_variables_are_those_that_it_reads_before_it_sets_them(text, names):
    assert "".join(Script(text).variables) == names
