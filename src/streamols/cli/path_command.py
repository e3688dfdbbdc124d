"""`streamols path`."""

from argparse import Namespace
from contextlib import closing
from functools import partial

import polars as pl

from ..errors import StreamolsError
from ..fitting.learning import Learning
from ..fitting.preparation import prepare
from ..fitting.regressors import keys_of
from ..sources.files.file_source import Files
from ..sources.key_cells import as_text
from ..sources.scan import scan
from ..sources.source import Role, SourceBatch
from .building import blank_model, check_outputs, read_options, request
from .choices import check_has_rows
from .stderr import Progress
from .stdout import warn_of_dropped, write_csv


def run(arguments: Namespace) -> int:
    with closing(Files(arguments.inputs, read_options(arguments), every_row=True)) as files:
        check_outputs(arguments, files.paths)
        learning, progress = prepare(files, blank_model(arguments), request(arguments)), Progress()
        for batch in scan(files, _Printing(learning, arguments)):
            progress.add(len(batch.rows), batch.progress)
    check_has_rows(learning.model)
    warn_of_dropped(learning.model)
    if arguments.save:
        learning.model.save(arguments.save)
    return 0


class _Printing:
    """A learning that prints each row's keys and kept cells, and then its line of the path."""

    def __init__(self, learning: Learning, arguments: Namespace) -> None:
        self._learning, self.position = learning, learning.position
        self._kept = list(dict.fromkeys([*keys_of(learning.model), *arguments.keep]))
        self.columns: dict[str, Role] = {**dict.fromkeys(self._kept, "copy"), **learning.columns}
        options = {name: getattr(arguments, name) for name in ("bse", "residuals", "delay")}
        self._learn_path, self._header = partial(learning.model.learn_path, **options), list[str]()

    def take(self, batch: SourceBatch) -> None:
        path: pl.DataFrame = self._learning.call(self._learn_path, batch.frame).to_frame()
        for name in set(self._kept).intersection(path.columns):
            raise StreamolsError(f"cannot keep {name!r}: the output has a column of that name")
        if self._header and path.columns != self._header:
            late = min(set(path.columns).symmetric_difference(self._header)).partition(".")[2]
            raise StreamolsError(
                f"{batch.origin}: the table has begun without a column for {late}; "
                "give each level a term of its own, as in I(1 * (g == 7))"
            )
        cells = (batch.frame[name] for name in self._kept)
        kept = [as_text(column) if column.dtype == pl.Object else column for column in cells]
        write_csv(pl.DataFrame([*kept, *path]), with_header=not self._header)
        self._header = path.columns
