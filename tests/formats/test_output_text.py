"""Outputs as the text that a model reads."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_pool.formats.output_text import Page, image_kind

pytestmark = pytest.mark.quick


def page_of(*chunks):
    page = Page()
    for chunk in chunks:
        page.add({"output_type": "stream", "name": "stdout", "text": chunk})
    return page


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        (["a\n", "\r1%", "\r2%", "\r", "3%\n", "b"], "a\n3%\nb"),
        (["a\r", "\nb\r\n"], "a\nb\n"),
        (["\x1b[31mred\x1b[0m\x1b[2K\x07"], "red\\x07"),
    ],
)
def test_a_progress_bar_is_its_last_state_and_controls_are_gone(chunks, text):
    assert page_of(*chunks).text == text


@given(st.lists(st.text("ab\r\n", max_size=5), max_size=8))
def test_it_does_not_matter_where_chunks_end(chunks):
    assert page_of(*chunks).text == page_of("".join(chunks)).text


@pytest.mark.parametrize("data", [b"GIF8 is a word", b"\x89PNGjunk", b"\xff\xd8\xff cut short"])
def test_what_only_begins_as_an_image_is_none(data):
    assert image_kind(data) is None
