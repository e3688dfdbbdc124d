"""The content decides a file's format, since pipes have no names and files often have wrong ones."""

import re
from collections.abc import Collection

from ...errors import StreamolsError
from ..read_options import ReadOptions
from . import columnar
from .blocks import Head
from .delimited import Delimited
from .json_lines import JsonLines
from .open_file import OpenFile
from .streams import Stream

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"ARROW1": "an Arrow file; save it as Parquet",
}


def open_file(stream: Stream, wanted: Collection[str], options: ReadOptions, every_row: bool) -> OpenFile:
    if stream.magic.startswith(b"PAR1"):
        return columnar.Columnar(stream, wanted, options, "Parquet", columnar.parquet)
    for magic, description in _OTHER_FORMATS.items():
        if stream.magic.startswith(magic):
            raise StreamolsError(f"{stream.name} is {description}")
    head = Head(stream, options.encoding)
    start = head.lines()[:4096]
    if re.match(rb'\s*(\[\s*\{|\{\s*[\r\n]\s*")', start):
        raise StreamolsError(
            f"{stream.name} is one JSON document, but JSON Lines has one object on each line"
        )
    if re.match(rb'(\s*(//|#|```).*)*\s*\{\s*["}]', start):
        return JsonLines(head, wanted, options)
    return Delimited(head, wanted, options, every_row)
