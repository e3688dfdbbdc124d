"""--plot: what a picture needs of the rows as they pass, and the image file."""

import os
from argparse import Namespace
from typing import Any

import numpy as np
import polars as pl

from ..errors import StreamolsError
from ..extras import required
from ..inference.cusum import cusum_test
from ..inference.path import Path
from ..inputs.tables import Table
from ..sources.plan import Plan
from ..sources.regressors import keys_of

_MOST_ROWS = 10_000
_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def _plots() -> Any:
    required("plot", "matplotlib")
    os.environ["MPLBACKEND"] = "agg"  # a file needs no display
    from .. import plots

    return plots


def check_plot(path: str) -> None:
    if not path.lower().endswith(_FORMATS):
        raise StreamolsError(f"cannot draw {path}: its name must end in one of {', '.join(_FORMATS)}")
    _plots()


def draw_coefficients(result: Any, path: str) -> None:
    _plots().coefficients(result).savefig(path, dpi=150)


class Trace:
    """Learns by a plan, and keeps evenly spaced rows for the line, the paths or the CUSUM test.

    The test alone needs one number from every row.
    """

    def __init__(self, plan: Plan, model: Any, arguments: Namespace) -> None:
        self._plan, self._kind, self._path = plan, arguments.plot_kind, arguments.plot
        if self._path is None:
            raise StreamolsError("--plot-kind needs --plot, to name the image")
        if keys_of(model):
            raise StreamolsError(f"--plot-kind {self._kind} draws one regression, not groups")
        if self._kind == "line" and list(plan.inputs.values()) != ["number"]:
            raise StreamolsError("--plot-kind line needs a model of just one numeric column")
        self._kept, self._residuals = pl.DataFrame(), [np.empty(0)]
        self._names: dict[Any, int] = {}
        self._count, self._stride = 0, 1

    def learn(self, model: Any, frame: pl.DataFrame) -> None:
        if self._kind == "cusum":
            self._residuals.append(self._plan.learn(model, frame, path={"residuals": True}).residuals)
        elif self._kind == "line":
            self._plan.learn(model, frame)
            self._keep({"x": frame[next(iter(self._plan.inputs))], "y": self._plan.response(Table(frame))})
        else:
            path = self._plan.learn(model, frame, path={"bse": True})
            columns: dict[str, Any] = {}
            for column, name in enumerate(path.names):
                number = self._names.setdefault(name, len(self._names))
                columns |= {f"params{number}": path.params[:, column], f"bse{number}": path.bse[:, column]}
            self._keep(columns)

    def _keep(self, columns: dict[str, Any]) -> None:
        rows = pl.DataFrame(columns).with_row_index("row", 0).cast({"row": pl.Int64})
        rows, self._count = rows.with_columns(pl.col("row") + self._count), self._count + rows.height
        while self._count > self._stride * _MOST_ROWS:
            self._stride *= 2
        self._kept = pl.concat([self._kept, rows], how="diagonal_relaxed").filter(
            pl.col("row") % self._stride == 0
        )

    def draw(self, result: Any) -> None:
        kept = self._kept
        if self._kind == "cusum":
            figure = _plots().cusum(cusum_test(np.concatenate(self._residuals)))
        elif kept.is_empty():
            raise StreamolsError("this run has read no rows to draw")
        elif self._kind == "line":
            figure = _plots().fitted_line(result, {next(iter(self._plan.inputs)): kept["x"]}, kept["y"])
        else:
            names = list(self._names)[: _plots().MOST_PANELS]
            params, bse = (
                kept.select(f"{kind}{n}" for n in range(len(names))).to_numpy() for kind in ("params", "bse")
            )
            unused = np.full(kept.height, np.nan)
            figure = _plots().paths(Path(names, params, unused, unused, bse), t=kept["row"].to_numpy())
            figure.axes[-1].set_xlabel("row")
        figure.savefig(self._path, dpi=150)
