"""A sheet of a workbook as delimited text, so that titles, totals and cells are read as in any other table."""

import csv
import io
from functools import partial

from ...errors import StreamolsError
from ...extras import required
from ..column_names import listed
from ..key_cells import cell_text
from ..read_options import ReadOptions
from .streams import Stream


def sheet_as_csv(stream: Stream, options: ReadOptions) -> Stream:
    required("excel", "python_calamine")
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(b"".join(stream.chunks())))
        sheet_named = partial(book.get_sheet_by_name, load_merged_cells=False)
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if options.sheet is None:
            visible = (sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible)
            names = [name for name in visible if sheet_named(name).height]
        else:
            names = [sheet.name for sheet in sheets if sheet.name == options.sheet]
        if len(names) != 1:
            if not names and options.sheet is None:
                raise StreamolsError(f"{stream.name} is empty")
            names = names or [sheet.name for sheet in sheets]
            raise StreamolsError(
                f"{stream.name} has the sheets {listed(names)}; name one, as in `sheet={names[0]!r}`"
            )
        rows = sheet_named(names[0]).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise StreamolsError(f"{stream.name} is not a readable workbook: {error}") from None
    text, mark = io.StringIO(), options.decimal_mark
    csv.writer(text).writerows(
        [cell_text(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in row]
        for row in rows
    )
    data = text.getvalue().encode()
    return Stream(stream.name, io.BufferedReader(io.BytesIO(data)), len(data))
