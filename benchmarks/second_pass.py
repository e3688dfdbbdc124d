"""Errors that need each row's residual, from a frame in memory, beside statsmodels on arrays and pyfixest."""

from importlib.util import find_spec

import numpy as np
import polars as pl
import statsmodels.api as sm
from timing import compare, report

from streamols import regress

ERRORS = {
    "Newey-West, 6 lags": ({"lags": 6}, lambda _: ("HAC", {"maxlags": 6})),
    "HC1": ({"cov_type": "HC1"}, lambda _: ("HC1", {})),
    "HC3": ({"cov_type": "HC3"}, lambda _: ("HC3", {})),
    "errors in {:,} clusters": ({"cluster": "g"}, lambda groups: ("cluster", {"groups": groups})),
}
LARGE = (1_000_000, 5, 1000), (200_000, 30, 1000), (20_000, 200, 1000)
SMALL = (500, 3, 40), (800, 12, 25), (2_000, 5, 1000), (3_300, 8, 150), (5_000, 3, 500)


def sample(rows, width, clusters):
    """The features as an array; and a frame of them, y and two keys, with its formula."""
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(X := rng.normal(size=(rows, width)))
    keys = {"g": rng.integers(0, clusters, rows), "h": rng.integers(0, 12, rows)}
    formula = f"y ~ {' + '.join(frame.columns)}"
    return X, frame.with_columns(y=X.sum(axis=1) + rng.normal(size=rows), **keys), formula


def robust(rows, width, clusters):
    X, frame, formula = sample(rows, width, clusters)
    y, exog, groups = frame["y"].to_numpy(), sm.add_constant(X), frame["g"].to_numpy()
    for name, (ours, theirs) in ERRORS.items():
        yield compare(
            f"{name.format(clusters)}, {rows:,} rows by {width}",
            lambda: regress(frame, formula, **ours).bse,  # noqa: B023 (it is called at once)
            {"statsmodels": lambda: sm.OLS(y, exog).fit("pinv", *theirs(groups)).bse},  # noqa: B023
            rows,
            1 if rows <= 5_000 else 5 if rows >= 200_000 and {"g", "HC1"}.isdisjoint(ours.values()) else None,
        )


def two_effects(rows, width, clusters):
    import pyfixest

    _, frame, formula = sample(rows, width, clusters)
    frame, formula = frame.to_pandas(), f"{formula} | g + h"
    ours = lambda: regress(frame, formula, cluster="g").bse  # noqa: E731
    theirs = lambda: pyfixest.feols(formula, frame, vcov={"CRV1": "g"}).se()  # noqa: E731
    np.testing.assert_allclose(list(ours().values()), theirs(), 1e-5)
    return compare(f"two effects, clustered, {rows:,} rows by {width}", ours, {"pyfixest": theirs}, rows, 10)


def run():
    for shape in *LARGE, *SMALL:
        yield from robust(*shape)
    if find_spec("pyfixest"):
        yield from (two_effects(*shape) for shape in SMALL)


if __name__ == "__main__":
    report(run())
