"""Reading a result, fits with robust errors, and predictions."""

from collections.abc import Iterator

import numpy as np
import polars as pl
import polars_ds
import statsmodels.api as sm
from statsmodels.stats.stattools import durbin_watson
from statsmodels.tsa.stattools import acf, q_stat
from timing import Comparison, compare, report

from streamols import OLS


def problem(rows: int, features: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    return X, X.sum(axis=1) + rng.normal(size=rows) * (1 + np.abs(X[:, 0]))


def fitted(X, y, w=None, **settings) -> OLS:
    model = OLS(**settings)
    model.learn_many(X, y, w)
    return model


def reading() -> Iterator[Comparison]:
    X, y = problem(100, 10)
    model, design = fitted(X, y), sm.add_constant(X)

    def ours():
        model._store._solved = None  # as after a new row, so that each call solves afresh
        return model.result().bse

    peer = {"statsmodels, 100 rows": lambda: sm.OLS(y, design).fit().bse}
    yield compare("`result().bse`, 10 features", ours, peer, target=5, unit="call")


def robust(rows: int, features: int, weighted: bool = False) -> Iterator[Comparison]:
    X, y = problem(rows, features)
    w = np.random.default_rng(1).uniform(0.5, 2, rows) if weighted else None
    frame, design = pl.DataFrame(X), sm.add_constant(X)
    both = frame.with_columns(y=y)
    query = polars_ds.lin_reg_report(*frame.columns, target="y", add_bias=True, std_err="hc1")

    def ours():
        return fitted(frame, y, w, fourth_moments=True).result("HC1").bse

    def statsmodels():
        return (sm.WLS(y, design, w) if weighted else sm.OLS(y, design)).fit(cov_type="HC1").bse

    np.testing.assert_allclose(list(ours().values()), statsmodels(), rtol=1e-9)
    work = f"{'weighted ' * weighted}fit with HC1, {rows:,} rows of {features} features"
    stated = (features, weighted) == (5, False)
    yield compare(work, ours, {"statsmodels": statsmodels}, rows, target=2 if stated else None)
    if not weighted:  # polars-ds has no robust errors for weighted fits
        yield compare(work, ours, {"polars-ds `lin_reg_report`": lambda: both.select(query)}, rows)


def series(rows: int, features: int, lags: int) -> Iterator[Comparison]:
    X, y = problem(rows, features)
    frame, design, shape = (
        pl.DataFrame(X),
        sm.add_constant(X),
        f"{rows:,} rows of {features} features, {lags} lags",
    )

    def our_tests():
        result = fitted(frame, y, lags=lags).result()
        return result.durbin_watson, result.acorr_ljungbox().statistic

    def their_tests():
        residuals = sm.OLS(y, design).fit().resid
        return durbin_watson(residuals), q_stat(acf(residuals, nlags=lags)[1:], rows)[0][-1]

    def our_errors():
        return list(fitted(frame, y, lags=lags, fourth_moments=True).result("HAC").bse.values())

    def their_errors():
        return sm.OLS(y, design).fit(cov_type="HAC", cov_kwds={"maxlags": lags}).bse

    for work, ours, theirs in (
        ("Durbin-Watson and Ljung-Box", our_tests, their_tests),
        ("Newey-West errors", our_errors, their_errors),
    ):
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-9)
        yield compare(f"fit with {work}, {shape}", ours, {"statsmodels": theirs}, rows)


def predicting(rows: int, features: int) -> Iterator[Comparison]:
    X, y = problem(rows, features)
    model = fitted(X, y)
    slopes, work = np.array(list(model.weights.values())), f"{rows:,} rows of {features} features"
    for layout, data in (("row-major", X), ("column-major", np.asfortranarray(X))):
        peer = {"`X @ b`": lambda data=data: data @ slopes}
        yield compare(
            f"`predict_many`, {work}, {layout}", lambda d=data: model.predict_many(d), peer, rows, 1 / 1.5
        )


def intervals(rows: int, features: int) -> Iterator[Comparison]:
    X, y = problem(rows, features)
    design = sm.add_constant(X)
    ours, theirs = fitted(X[:1000], y[:1000]).result(), sm.OLS(y[:1000], design[:1000]).fit()
    peer = {"statsmodels": lambda: theirs.get_prediction(design).summary_frame()}
    work = f"`predict_interval_many`, {rows:,} rows of {features} features"
    yield compare(work, lambda: ours.predict_interval_many(X), peer, rows)


def run() -> Iterator[Comparison]:
    yield from reading()
    yield from robust(1_000_000, 5)
    yield from robust(1_000_000, 5, weighted=True)
    yield from robust(1_000_000, 2)
    yield from robust(100_000, 20)
    yield from series(1_000_000, 5, 6)
    yield from series(1_000_000, 5, 100)
    yield from series(100_000, 20, 6)
    for features in (2, 10, 50):
        yield from predicting(1_000_000, features)
    yield from predicting(10_000, 10)
    yield from intervals(1_000_000, 10)


if __name__ == "__main__":
    report(run())
