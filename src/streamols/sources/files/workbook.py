"""A sheet of a workbook as delimited text, so that titles, totals and cells are read as in any other table."""

import csv
import io
from collections.abc import Collection, Sequence

from ...errors import StreamolsError
from ...extras import required
from ..column_names import folded, listed
from ..key_cells import cell_text
from ..read_options import ReadOptions
from .header import ROWS_SEARCHED
from .streams import Stream


def sheet_as_csv(stream: Stream, wanted: Collection[str], options: ReadOptions) -> Stream:
    """The sheet that is named, or else the only one that has the wanted columns."""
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
