"""One regression for each key, results included, beside polars-ds and DuckDB."""

import duckdb
import numpy as np
import polars as pl
import polars_ds as pds
from core import named, problem
from timing import Comparison, best_times, compare, report

from streamols import OLS, DecayingOLS, Grouped

HALF_LIFE = 50
SLOPE = "SELECT key, regr_slope(y, x0) FROM sales GROUP BY key"
FIGURES = """SELECT key, regr_slope(y, x0), regr_intercept(y, x0), regr_r2(y, x0), regr_sxx(y, x0), regr_syy(y, x0),
    regr_count(y, x0) FROM sales GROUP BY key"""
# DuckDB has no weighted regression, so it is asked only for the sums from which the figures follow.
SUMS = """SELECT key, count(*), sum(w), sum(w * x0), sum(w * y), sum(w * x0 * x0), sum(w * x0 * y), sum(w * y * y)
    FROM {} GROUP BY key"""
DECAYED = f"""(SELECT key, x0, y, pow(0.5, (row_number() OVER (PARTITION BY key ORDER BY rowid DESC) - 1) / {HALF_LIFE})
    AS w FROM sales)"""


class Sales:
    def __init__(self, rows, count, width, text):
        X, self.y = problem(rows, width)
        rng = np.random.default_rng(0)
        keys, self.w = pl.Series(rng.permutation(rows) % count), rng.random(rows)
        self.names = list(named(X))
        self.features = pl.DataFrame(named(X)).with_columns(
            key="store-" + keys.cast(pl.String) if text else keys
        )
        self.frame = self.features.with_columns(y=self.y, w=self.w)
        self.title = f"{rows:,} × {width} in {count:,} groups, {'text' if text else 'integer'} keys"

    def ours(self, template=None, w=None):
        model = Grouped(template or OLS(), by="key")
        model.learn_many(self.features, self.y, w)
        return model.results()

    def database(self):
        """DuckDB reads its own table, which is quicker for it than reading the frame."""
        database = duckdb.connect()
        database.execute("SET enable_progress_bar = false")
        database.from_arrow(self.frame.to_arrow()).create("sales")
        return lambda query: lambda: database.sql(query).pl()


def beside_polars(rows, count, width, text):
    sales = Sales(rows, count, width, text)
    fit = pds.lin_reg(*sales.names, target="y", add_bias=True)
    return compare(
        sales.title, sales.ours, {"polars-ds": lambda: sales.frame.group_by("key").agg(fit)}, rows, 3
    )


def beside_duckdb(rows, count, text):
    sales = Sales(rows, count, 1, text)
    asked = sales.database()
    times = best_times({"": sales.ours, "the same figures": asked(FIGURES), "the slope alone": asked(SLOPE)})
    for peer, target in (("the same figures", 2), ("the slope alone", None)):
        yield Comparison(sales.title, times[""] / rows, f"DuckDB, {peer}", times[peer] / rows, target)


def uneven(rows, count):
    sales = Sales(rows, count, 1, text=False)
    asked = sales.database()
    for kind, ours, source in (
        ("weights", lambda: sales.ours(w=sales.w), "sales"),
        (f"half-life {HALF_LIFE}", lambda: sales.ours(DecayingOLS(HALF_LIFE)), DECAYED),
    ):
        peers = {"DuckDB, float64 sums alone": asked(SUMS.format(source))}
        yield compare(f"{sales.title}, {kind}", ours, peers, rows, 2)


def run():
    for rows, count in ((1_000_000, 10_000), (10_000_000, 1_000_000)):
        for text in (False, True):
            yield from (beside_polars(rows, count, width, text) for width in (1, 5))
            yield from beside_duckdb(rows, count, text)
    for count in (100, 10_000, 100_000):
        for text in (False, True):
            yield from beside_duckdb(10_000_000, count, text)
    for count in (100, 10_000, 1_000_000):
        yield from uneven(10_000_000, count)


if __name__ == "__main__":
    report(run())
