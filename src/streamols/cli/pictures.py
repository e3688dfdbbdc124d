"""--plot: what a picture needs of the rows as they pass, and the image file."""

import os
from argparse import Namespace
from collections.abc import Hashable
from functools import partial
from types import ModuleType

import numpy as np
import polars as pl

from ..errors import StreamolsError
from ..extras import required
from ..fitting.learning import Learning
from ..fitting.readout import Fit
from ..inference.path import Path, cusum_test
from ..inference.result import Result
from ..inputs.tables import Table
from ..models.grouped import Grouped
from ..sources.source import SourceBatch

_MOST_ROWS = 10_000
_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def _plots() -> ModuleType:
    required("plot", "matplotlib")
    os.environ["MPLBACKEND"] = "agg"  # a file needs no display
    from .. import plots

    return plots


def alpha(arguments: Namespace) -> float:
    """The level of intervals and tests."""
    return float(arguments.alpha or 0.05)


def check_path(path: str) -> None:
    if not path.lower().endswith(_FORMATS):
        raise StreamolsError(f"cannot draw {path}: its name must end in one of {', '.join(_FORMATS)}")
    _plots()


def draw(fit: Fit, arguments: Namespace) -> None:
    """The search that chose a fit's penalty, or else its coefficients."""
    if fit.search:
        _plots().cross_validation(fit.search).savefig(arguments.plot, dpi=150)
    else:
        _plots().coefficients(fit.result, alpha=alpha(arguments)).savefig(arguments.plot, dpi=150)


class Trace:
    """A learning that keeps evenly spaced rows for the line or the paths, or one number a row for CUSUM."""

    def __init__(self, learning: Learning, arguments: Namespace) -> None:
        self._learning, self._kind, self._path = learning, arguments.plot_kind, arguments.plot
        self.columns, self.position, self._alpha = learning.columns, learning.position, alpha(arguments)
        if self._path is None:
            raise StreamolsError("--plot-kind needs --plot, to name the image")
        if isinstance(learning.model, Grouped):
            raise StreamolsError(f"--plot-kind {self._kind} draws one regression, not groups")
        if self._kind == "cusum" and (learning.model.spec.window or learning.model.spec.half_life):
            raise StreamolsError(
                "--plot-kind cusum is for a plain fit: a window or half-life follows a break, and hides it"
            )
        if self._kind == "line" and list(learning.inputs.values()) != ["number"]:
            raise StreamolsError("--plot-kind line needs a model of just one numeric column")
        wanted = "bse" if self._kind == "paths" else "residuals"
        self._learn_path = partial(learning.model.learn_path, **{wanted: True})
        self._kept, self._residuals = pl.DataFrame(), [np.empty(0)]
        self._names: dict[Hashable, int] = {}
        self._count, self._stride = 0, 1

    def take(self, batch: SourceBatch) -> None:
        learning, table = self._learning, Table(batch.frame)
        if self._kind == "cusum":
            self._residuals.append(np.asarray(learning.call(self._learn_path, table).residuals))
        elif self._kind == "line":
            learning.take(batch)
            self._keep({"x": table.column(*learning.inputs), "y": learning.response(table)})
        else:
            path, columns = learning.call(self._learn_path, table), dict[str, np.ndarray]()
            for name, params, bse in zip(path.names, path.params.T, np.asarray(path.bse).T, strict=True):
                number = self._names.setdefault(name, len(self._names))
                columns |= {f"params{number}": params, f"bse{number}": bse}
            self._keep(columns)

    def _keep(self, columns: dict[str, np.ndarray]) -> None:
        rows = pl.DataFrame(columns).with_row_index("row", 0).cast({"row": pl.Int64})
        rows, self._count = rows.with_columns(pl.col("row") + self._count), self._count + rows.height
        while self._count > self._stride * _MOST_ROWS:
            self._stride *= 2
        rows = pl.concat([self._kept, rows], how="diagonal_relaxed")
        self._kept = rows.filter(pl.col("row") % self._stride == 0)

    def draw(self, result: Result) -> None:
        kept, alpha = self._kept, self._alpha
        if self._kind == "cusum":
            figure = _plots().cusum(cusum_test(np.concatenate(self._residuals), alpha=alpha))
        elif kept.is_empty():
            raise StreamolsError("this run has read no rows to draw")
        elif self._kind == "line":
            X = dict.fromkeys(self._learning.inputs, kept["x"])
            figure = _plots().fitted_line(result, X, kept["y"], alpha=alpha)
        else:
            names = list(self._names)[: _plots().MOST_PANELS]
            params, bse = (
                kept.select(f"{kind}{n}" for n in range(len(names))).to_numpy() for kind in ("params", "bse")
            )
            unused = np.full(kept.height, np.nan)
            path = Path(names, params, unused, unused, bse)
            figure = _plots().paths(path, t=kept["row"].to_numpy(), alpha=alpha)
            figure.axes[-1].set_xlabel("row")
        figure.savefig(self._path, dpi=150)
