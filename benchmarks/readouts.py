"""Many targets, and targets by segment, from a frame in memory."""

from importlib.util import find_spec

import numpy as np
import polars as pl
from timing import compare, report

from streamols import regress


def experiment(rows, targets, segments=1):
    """The frame, its targets, and the formula of them all. Each user has five rows, in one segment."""
    rng, names = np.random.default_rng(0), [f"y{j}" for j in range(targets)]
    user = rng.permutation(rows) // 5
    frame = pl.DataFrame({name: rng.normal(size=rows) for name in names}).with_columns(
        user=user, segment=user % segments, treated=user // segments % 2 * 1.0, before=rng.normal(size=rows)
    )
    return frame, names, f"{' + '.join(names)} ~ treated + before"


def by_hand(frame, names):
    """The HC1 errors of all the targets at once, as a practised user of numpy would write them."""
    X = np.column_stack([np.ones(len(frame)), frame["treated"], frame["before"]])
    Y, solver = frame.select(names).to_numpy(), np.linalg.solve(X.T @ X, X.T)
    residuals = Y - X @ (solver @ Y)
    return np.sqrt(solver**2 @ residuals**2 * len(X) / (len(X) - 3))


def many_targets(count, rows, target):
    frame, names, formula = experiment(rows, count)
    ours = lambda: regress(frame, formula, cov_type="HC1").to_frame()["bse"]  # noqa: E731
    np.testing.assert_allclose(ours(), by_hand(frame, names).T.ravel(), 1e-9)
    peers = {"numpy by hand": lambda: by_hand(frame, names)}
    return compare(f"{count:,} targets on {rows:,} rows, HC1", ours, peers, count, target, "target")


def by_segment(sample=4):
    """pyfixest's loop is timed on a `sample` of the segments, since each takes as long as another."""
    import pyfixest

    frame, names, formula = experiment(200_000, 50, 200)
    some = frame.filter(pl.col("segment") < sample).to_pandas()

    def loop():
        return [
            pyfixest.feols(f"{name} ~ treated + before", rows, vcov={"CRV1": "user"}).se()
            for _, rows in some.groupby("segment")
            for name in names
        ]

    ours = lambda: regress(frame, formula, by="segment", cluster="user").to_frame()  # noqa: E731
    errors = ours().filter(pl.col("segment") < sample).sort("segment", maintain_order=True)["bse"]
    np.testing.assert_allclose(errors, np.concatenate(loop()), 1e-9)
    work = "50 targets by 200 segments of 1,000 rows, clustered"
    comparison = compare(work, ours, {"a loop of pyfixest": loop}, 50 * 200, 20, "fit")
    comparison.theirs *= 200 / sample
    return comparison


def run():
    yield many_targets(1000, 30_000, 1 / 3)
    yield many_targets(5000, 30_000, None)
    if find_spec("pyfixest"):
        yield by_segment()


if __name__ == "__main__":
    report(run())
