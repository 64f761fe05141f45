"""Reading a text file in whatever encoding it has, and writing it back in the same."""

import codecs

import pytest

from kernel_pool.sdk.text import encode_like, read_text

TEXT = "x = 'é'\r\ny = 2\rz = 3\n"
SAVED = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": codecs.BOM_UTF8 + TEXT.encode(),
    "little-endian": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "little-endian with no mark": TEXT.encode("utf-16-le"),
}


@pytest.mark.parametrize("python", [False, True])
@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_text_is_read_and_goes_back_as_it_came(data, python, tmp_path):
    (path := tmp_path / "a.py").write_bytes(data)
    assert read_text(path, python=python) == "x = 'é'\ny = 2\nz = 3\n"
    assert read_text(data, python=python, keep_ends=True) == TEXT
    assert encode_like(data, TEXT, python=python) == data


def test_only_python_obeys_a_coding_line():
    data = (text := "# coding: latin-1\nx = 'é'\n").encode("latin-1")
    assert read_text(data, python=True) == text and encode_like(data, text, python=True) == data
    assert read_text(data, errors="replace") == text.replace("é", "\ufffd")
    with pytest.raises(UnicodeError):
        encode_like(data, "€", python=True)


@pytest.mark.parametrize("data", [b"x = '\xe9'", b"# coding: none\n", b"# coding: hex\n"])
def test_what_is_not_text_raises_one_kind_of_error(data):
    with pytest.raises(UnicodeError):
        read_text(data, python=True)
