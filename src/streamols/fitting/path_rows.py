"""A batch as its rows of output: for `streamols path`, `kafka --emit`, the polars expression and `fit_paths`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import polars as pl

from ..data.tables import Table
from ..data.values import Data
from ..errors import StreamolsError
from ..io.key_cells import as_text
from ..io.source import Columns
from .learning import AnyRegressor, Learning

Fields = dict[str, pl.DataType]


@dataclass
class PathRows:
    """`options` go to `learn_path` as they are. `kept` are the input columns that go beside the path."""

    learning: Learning
    options: Mapping[str, Any]
    kept: Sequence[str] = ()

    @property
    def columns(self) -> Columns:
        return {**dict.fromkeys(self.kept, "copy"), **self.learning.columns}

    def path(self, frame: Data, fields: Fields | None = None) -> pl.DataFrame:
        """Learn a frame of any library, and give its path's table. That gains any `fields` that it lacks, as NaN."""
        learn = partial(self.learning.model.learn_path, **self.options)
        path: pl.DataFrame = self.learning.call(learn, Table(frame)).to_frame()
        for name in set(self.kept).intersection(path.columns):
            raise StreamolsError(f"cannot keep {name!r}: the output has a column of that name")
        absent = [pl.lit(math.nan).alias(name) for name in fields or () if name not in path.columns]
        return path.with_columns(absent) if absent else path

    def rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The kept columns, and then the path."""
        cells = (frame[name] for name in self.kept)
        return pl.DataFrame([*(as_text(c) if c.dtype == pl.Object else c for c in cells), *self.path(frame)])

    def fields(self) -> Fields:
        """The path's columns as the model stands, from a trial on no rows, which also checks the options."""
        trial = self.on(self.learning.model.clone(include_attributes=True))
        return dict(trial.path(pl.DataFrame(schema=dict.fromkeys(self.columns, pl.Float64))).schema)

    def on(self, model: AnyRegressor) -> Self:
        """The same, with another model to teach."""
        return replace(self, learning=replace(self.learning, model=model))
