"""The lasso with ten folds and a hundred penalties, from the rows to the best fit. glmnet runs if Rscript has it."""

import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LassoCV
from sklearn.model_selection import PredefinedSplit
from timing import Comparison, best_times, report

from streamols import OLS, Grouped

GLMNET = """
if (!requireNamespace("glmnet", quietly = TRUE)) quit()
read <- function(name) { path <- file.path(commandArgs(TRUE), name); readBin(path, "double", file.size(path) / 8) }
y <- read("y"); X <- matrix(read("X"), length(y)); folds <- read("folds") + 1; lambda <- read("lambda")
cat(system.time(glmnet::cv.glmnet(X, y, foldid = folds, lambda = lambda, standardize = FALSE))[["elapsed"]])
"""


def glmnet_seconds(**arrays: np.ndarray) -> float | None:
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        for name, array in arrays.items():
            array.T.astype(float).tofile(Path(folder, name))
        Path(folder, "time.R").write_text(GLMNET)
        seconds = subprocess.check_output(["Rscript", Path(folder, "time.R"), folder], text=True)
    return float(seconds) if seconds else None


def lasso(rows: int, features: int, used: int, correlation: float) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    X = (1 - correlation) ** 0.5 * rng.normal(size=(rows, features)) + correlation**0.5 * rng.normal(
        size=(rows, 1)
    )
    y, folds = X[:, :used] @ rng.normal(size=used) + 3 * rng.normal(size=rows), rng.integers(10, size=rows)
    frame = pl.DataFrame(X).with_columns(fold=folds)

    def ours():
        groups = Grouped(OLS(), by="fold")
        groups.learn_many(frame, y)
        return groups.cross_validate()

    search = ours()
    alphas, start = search.l1 / (2 * rows), time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        theirs = LassoCV(alphas=alphas, cv=PredefinedSplit(folds)).fit(X, y)
    peers = {"scikit-learn": time.perf_counter() - start}
    # It stops at a tolerance.
    np.testing.assert_allclose(search.mse, theirs.mse_path_.mean(axis=1), rtol=2e-2)
    peers["glmnet"] = glmnet_seconds(X=X, y=y, folds=folds, **{"lambda": alphas})
    work = f"lasso with 10 folds, {rows:,} × {features}, {used} in use, correlation {correlation}"
    seconds = best_times({"": ours}, seconds=2)[""]
    for peer, their_seconds in peers.items():
        if their_seconds:
            yield Comparison(work, seconds, peer, their_seconds, 20, "fit")


def run() -> Iterator[Comparison]:
    yield from lasso(1_000_000, 50, 10, 0.0)
    yield from lasso(100_000, 300, 10, 0.0)
    yield from lasso(100_000, 300, 300, 0.5)


if __name__ == "__main__":
    report(run())
