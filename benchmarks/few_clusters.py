"""CR3 and the wild cluster bootstrap, each with its fit, beside pyfixest. Its bootstrap needs wildboottest."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pyfixest
from timing import compare, report

from streamols import regress

ROWS, CLUSTERS, FORMULA = 1_000_000, 50, "y ~ x0 + x1 + x2 + x3 + x4"


def run():
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(ROWS, 5)), rng.integers(0, CLUSTERS, ROWS)
    y = X[:, 1:].sum(axis=1) + rng.normal(size=CLUSTERS)[groups] + rng.normal(size=ROWS)
    frame, size = (
        pd.DataFrame(X).add_prefix("x").assign(y=y, g=groups),
        f"{ROWS:,} rows by 5, {CLUSTERS} clusters",
    )
    yield compare(
        f"CR3, {size}",
        lambda: regress(frame, FORMULA, cluster="g", cov_type="CR3").bse,
        {"pyfixest": lambda: pyfixest.feols(FORMULA, frame, vcov={"CRV3": "g"}).se()},
        ROWS,
        10,
    )
    if find_spec("wildboottest"):
        yield compare(
            f"wild cluster bootstrap, 9,999 replicates, {size}",
            lambda: regress(frame, FORMULA, cluster="g").wild_bootstrap("x0"),
            {
                "pyfixest": lambda: pyfixest.feols(FORMULA, frame, vcov={"CRV1": "g"}).wildboottest(
                    9999, param="x0"
                )
            },
            ROWS,
            10,
        )


if __name__ == "__main__":
    report(run())
