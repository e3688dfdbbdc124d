"""Wide and sparse models, beside numpy, scikit-learn, river and our own narrow ones."""

import numpy as np
import polars as pl
from core import dict_rows, learning, problem
from river import linear_model, preprocessing
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import OneHotEncoder
from timing import compare, report

from streamols import OLS
from streamols.sklearn import OLSRegressor


def category(terms, text, rows=2_000_000):
    def fitting(levels):
        rng = np.random.default_rng(levels)
        g, x = pl.Series(rng.integers(levels, size=rows)), rng.normal(size=rows)
        frame, y = pl.DataFrame({"x": x, "g": "city " + g.cast(pl.String) if text else g}), x + g / levels

        def work():
            model = OLS(terms=terms)
            model.learn_many(frame, y)
            return model.weights

        return work

    work = f"`{terms}`, 1,000 {'text' if text else 'integer'} levels, {rows:,} rows, with the solve"
    return compare(work, fitting(1000), {"ours, 10 levels": fitting(10)}, rows, 1 / 5)


def sparse_rows(keys, count, hashed=False):
    rng = np.random.default_rng(keys)
    rows = [({"x": x["x0"], f"level{rng.integers(keys)}": 1}, y) for x, y in dict_rows(count, 1)]
    if hashed:
        hasher = preprocessing.FeatureHasher(keys, seed=0)
        rows = [(hasher.transform_one({n: str(rng.integers(999)) for n in "abcde"}), y) for _, y in rows]
    work = f"`learn_one`, {count:,} {'hashed' if hashed else 'one-hot'} rows of {keys} keys, with the solve"
    return compare(
        work, learning(OLS, rows), {"river SGD": learning(linear_model.LinearRegression, rows)}, count, 1
    )


def encoded(rows, columns, levels):
    rng = np.random.default_rng(levels)
    X = OneHotEncoder().fit_transform(rng.integers(levels, size=(rows, columns)))
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=rows)
    work = f"`OLSRegressor` behind `OneHotEncoder`, {rows:,} × {columns} of {levels} levels"
    peers = {
        "scikit-learn's `LinearRegression`, iterative": lambda: LinearRegression().fit(X, y),
        "scikit-learn's `Ridge`, iterative": lambda: Ridge(1e-6).fit(X, y),
    }
    yield compare(f"{work}, fit", lambda: OLSRegressor().fit(X, y).coef_, peers, rows)
    ours, theirs = OLSRegressor().fit(X, y), LinearRegression().fit(X, y)
    yield compare(
        f"{work}, predict", lambda: ours.predict(X), {"scikit-learn": lambda: theirs.predict(X)}, rows
    )


def dense(rows, width):
    X, y = problem(rows, width)

    def ours():
        model = OLS()
        model.learn_many(X, y)
        return model.result().bse

    def theirs():
        gram = X.T @ X
        return np.linalg.cholesky(gram), np.linalg.inv(gram)

    work = f"learn, solve and standard errors, {rows:,} × {width:,}"
    return compare(work, ours, {"numpy's product, Cholesky and inverse": theirs}, target=1 / 2, unit="fit")


def run():
    yield category("x + C(g)", text=False)
    yield category("x + C(g)", text=True)
    yield category("x:C(g)", text=False)
    for count in (4000, 50_000):
        yield from (sparse_rows(keys, count) for keys in (20, 130, 500))
    yield sparse_rows(256, 50_000, hashed=True)
    yield from encoded(1_000_000, 3, 100)
    yield from encoded(200_000, 10, 100)
    for rows, width in ((2000, 1000), (50_000, 1000), (4000, 2000), (8192, 4096)):
        yield dense(rows, width)


if __name__ == "__main__":
    report(run())
