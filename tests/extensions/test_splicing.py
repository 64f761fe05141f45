import pytest

from kernel_pool_analysis.syntax import Source, below, text
from kernel_pool_extensions.splicing import (
    Editor,
    Splice,
    Text,
    spliced,
    spliced_lines,
    with_line,
    with_lines_after,
)


def test_splices_refer_to_the_unchanged_text_and_insertions_keep_their_order():
    splices = [Splice(3, 4, "D"), Splice(1, 2, ""), Splice(1, 1, "y"), Splice(1, 1, "x")]
    assert spliced("abcde", splices) == "ayxcDe"
    assert spliced_lines(["a\n", "b\r\n", "c"], [(2, 3, "C"), (0, 1, "")]) == "b\r\nC"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_keep_their_ends(end):
    code = end.join("ab")
    assert with_line(code, 1, "A") == end.join("Ab")
    added = [with_lines_after(code, number, ["x", "y"]) for number in range(3)]
    assert added == [end.join(each) for each in ("xyab", "axyb", "abxy")]


def test_both_kinds_of_tree_count_bytes():
    code = "a = 'é😀' + b\nif (a):\n  f('ü', c)\n"
    call = Source(code, "python").tree.body[1].body[0].value
    assert (Text(code).text(call.args[1]), Text(code).indent(call)) == ("c", "  ")
    nodes = [*below(Source(code, "deno").tree)]
    assert [Text(code).text(each) for each in nodes] == [text(each) for each in nodes]


def test_a_node_that_is_taken_brings_its_edits_along():
    editor = Editor("f(é + 1, b)")
    first, second = Source(editor.code, "python").tree.body[0].value.args
    editor.replace(first.right, "2")
    moved = editor.take(first)
    editor.replace(first, editor.take(second))
    editor.replace(second, moved)
    assert editor.result() == "f(b, é + 2)"
