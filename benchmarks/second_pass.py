"""Errors that need each row's residual, from a frame in memory, beside statsmodels."""

import numpy as np
import polars as pl
import statsmodels.api as sm
from timing import compare, report

from streamols import regress

ERRORS = {
    "Newey-West, 6 lags": ({"lags": 6}, lambda _: ("HAC", {"maxlags": 6})),
    "HC3": ({"cov_type": "HC3"}, lambda _: ("HC3", {})),
    "errors in 1,000 clusters": ({"cluster": "g"}, lambda groups: ("cluster", {"groups": groups})),
}


def run():
    rng = np.random.default_rng(0)
    for rows, width in (1_000_000, 5), (200_000, 30), (20_000, 200), (2_000, 5):
        X, groups = rng.normal(size=(rows, width)), rng.integers(0, 1000, rows)
        y, exog = X.sum(axis=1) + rng.normal(size=rows), sm.add_constant(X)
        frame = pl.DataFrame(X)
        formula, frame = f"y ~ {' + '.join(frame.columns)}", frame.with_columns(y=y, g=groups)
        for name, (ours, theirs) in ERRORS.items():
            yield compare(
                f"{name}, {rows:,} rows by {width}",
                lambda: regress(frame, formula, **ours).bse,  # noqa: B023 (it is called at once)
                {"statsmodels": lambda: sm.OLS(y, exog).fit("pinv", *theirs(groups)).bse},  # noqa: B023
                rows,
                5 if rows >= 200_000 and "g" not in ours.values() else None,
            )


if __name__ == "__main__":
    report(run())
