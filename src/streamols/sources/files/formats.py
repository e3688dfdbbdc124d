"""Opening a file. Its content decides its format, since pipes have no names and files often have wrong ones."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from ...errors import StreamolsError
from ...extras import required
from ..column_names import folded, listed
from ..key_cells import cell_text
from ..read_options import ReadOptions
from .columnar import Columnar
from .delimited import Delimited
from .streams import Stream
from .table_rows import ROWS_SEARCHED
from .text_file import Head, JsonLines, OpenFile, Reading

_COLUMNAR = {rb"PAR1": "Parquet", rb"ARROW1|\xff{4}": "Arrow", rb"<stata_dta>|[n-s][\x01\x02]\x01": "Stata"}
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


def open_file(stream: Stream, reading: Reading) -> OpenFile:
    wanted, options, every_row, _ = reading
    for magic, kind in _COLUMNAR.items():
        if re.match(magic, stream.magic):
            return Columnar(stream, reading, kind)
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


def sheet_as_csv(stream: Stream, wanted: Collection[str], options: ReadOptions) -> Stream:
    """The sheet that is named, or else the only one that has the wanted columns.

    As delimited text, its titles, totals and cells are read as those of any other table.
    """
    required("excel", "python_calamine")
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    def rows_of(name: str, most: int | None = None) -> Sequence[Sequence[object]]:
        return book.get_sheet_by_name(name, load_merged_cells=False).to_python(
            skip_empty_area=False, nrows=most
        )

    def has_columns(name: str) -> bool:
        cells = ({folded(cell_text(cell)) for cell in row} for row in rows_of(name, ROWS_SEARCHED))
        return any(row.issuperset(map(folded, wanted)) for row in cells)

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(b"".join(stream.chunks())))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if options.sheet is not None:
            chosen = [name for name in names if name == options.sheet]
        else:
            chosen = names if len(names) == 1 else list(filter(has_columns, names))
        if len(chosen) != 1:
            names = chosen or names
            advice = f"name one, as in `sheet={names[0]!r}`" if names else "none has cells"
            raise StreamolsError(f"{stream.name} has the sheets {listed(names)}; {advice}")
        rows = rows_of(chosen[0])
    except CalamineError as error:
        raise StreamolsError(f"{stream.name} is not a readable workbook: {error}") from None
    text, mark = io.StringIO(), options.decimal_mark
    csv.writer(text).writerows(
        [cell_text(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in row]
        for row in rows
    )
    data = text.getvalue().encode()
    return Stream(stream.name, io.BufferedReader(io.BytesIO(data)), len(data))
