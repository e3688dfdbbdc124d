"""The content decides a file's format, since pipes have no names and files often have wrong ones."""

import re
from collections.abc import Collection
from dataclasses import replace

from ...errors import StreamolsError
from ..read_options import ReadOptions
from . import columnar
from .delimited import Delimited
from .json_lines import JsonLines
from .open_file import OpenFile
from .streams import Stream
from .text_file import Head
from .workbook import sheet_as_csv

_COLUMNAR = {
    rb"PAR1": ("Parquet", columnar.parquet),
    rb"ARROW1": ("Arrow", columnar.arrow),
    rb"\xff{4}": ("Arrow", columnar.arrow_stream),
    rb"<stata_dta>|[n-s][\x01\x02]\x01": ("Stata", columnar.stata),
}
_WORKBOOK = rb"PK\x03\x04|\xd0\xcf\x11\xe0"
_OTHER_FORMATS = {
    rb"\$FL[23]": "an SPSS file",
    rb"\x00{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": "a SAS file",
    rb"RD[AX][23]\n|X\n\x00\x00": "an R data file",
    rb"MATLAB \d": "a MATLAB file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a numpy array",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"SQLite format 3|.{8}DUCK": "a database",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x20](?=.*\x00)": "an ORC file",
    rb"FEA1": "a Feather file of version 1",
    rb"7z\xbc\xaf|Rar!|.{257}ustar|\x04\x22\x4d\x18": "a 7z, rar, tar or lz4 archive",
    rb"%PDF-": "a PDF",
    rb"(\xef\xbb\xbf)?\s*(?i:<\?xml|<!doctype|<html|<table)": "an XML or HTML document",
    rb".{7}\x00\{.*data_offsets": "a saved model",
}


def open_file(stream: Stream, wanted: Collection[str], options: ReadOptions, every_row: bool) -> OpenFile:
    for magic, (kind, scan) in _COLUMNAR.items():
        if re.match(magic, stream.magic):
            return columnar.Columnar(stream, wanted, options, kind, scan)
    if re.match(_WORKBOOK, stream.magic):
        options = replace(options, separator=",", decimal=options.decimal_mark, encoding="utf-8")
        return Delimited(Head(sheet_as_csv(stream, wanted, options), "utf-8"), wanted, options, every_row)
    for magic, description in _OTHER_FORMATS.items():
        if re.match(magic, stream.magic, re.DOTALL):
            raise StreamolsError(
                f"{stream.name} is {description}, which is not read; save it as CSV or Parquet"
            )
    head = Head(stream, options.encoding)
    if 20 * len(re.findall(rb"[\x00-\x08\x0e-\x1a]", start := head.lines()[:4096])) > len(start):
        raise StreamolsError(
            f"{stream.name} is in no format that is read, or is not UTF-8 text but needs `encoding='utf-16'`"
        )
    if re.match(rb'\s*(\[\s*\{|\{\s*[\r\n]\s*")', start):
        raise StreamolsError(
            f"{stream.name} is one JSON document, but JSON Lines has one object on each line"
        )
    if re.match(rb'(\s*(//|#|```).*)*\s*\{\s*["}]', start):
        return JsonLines(head, wanted, options)
    return Delimited(head, wanted, options, every_row)
