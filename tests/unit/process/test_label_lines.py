import os

import pytest

from mpirpc._process.label_lines import _LabelledOutput


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([b"a", b"b\nc\n\n"], b"> ab\n> c\n> \n"),
        ([b"a\r", b"\nb"], b"> a\r\n> b\n"),
        ([b"1%\r2%\r", b"3%\n"], b"> 1%\r> 2%\r> 3%\n"),
        ([b"name? ", None, b"\xff\n"], b"> name? \xff\n"),
        ([b"no end", None], b"> no end\n"),
    ],
)
def test_each_line_gets_one_label_however_it_arrives(pieces, expected):
    source, target = os.pipe()
    stream = _LabelledOutput(b"> ", target)
    for piece in pieces:
        stream.flush() if piece is None else stream.add(piece)
    stream.flush(b"\n")
    os.close(target)
    with open(source, "rb") as file:
        assert file.read() == expected
