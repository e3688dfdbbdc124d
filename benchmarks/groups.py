"""One regression for each key, results included, beside polars-ds and DuckDB."""

import duckdb
import numpy as np
import polars as pl
import polars_ds as pds
from core import named, problem
from timing import compare, report

from streamols import OLS, Grouped


def groups(rows, count, width, text):
    X, y = problem(rows, width)
    keys = pl.Series("key", np.random.default_rng(0).permutation(rows) % count)
    features = pl.DataFrame(named(X)).with_columns("store-" + keys.cast(pl.String) if text else keys)
    features = features.rename({features.columns[-1]: "key"})
    frame, names = features.with_columns(y=y), list(named(X))

    def ours():
        model = Grouped(OLS(), by="key")
        model.learn_many(features, y)
        return model.results()

    work = f"{rows:,} × {width} in {count:,} groups, {'text' if text else 'integer'} keys"
    fit = pds.lin_reg(*names, target="y", add_bias=True)
    yield compare(work, ours, {"polars-ds": lambda: frame.group_by("key").agg(fit)}, rows, 3)
    if width == 1:
        # DuckDB reads its own table, which is quicker for it than reading the frame.
        database = duckdb.connect()
        database.execute("SET enable_progress_bar = false")
        database.from_arrow(frame.to_arrow()).create("sales")
        query = "SELECT key, regr_slope(y, x0) FROM sales GROUP BY key"
        yield compare(work, ours, {"DuckDB": lambda: database.sql(query).pl()}, rows, 1)


def run(sizes=((1_000_000, 10_000), (10_000_000, 1_000_000))):
    for rows, count in sizes:
        for width in (1, 5):
            for text in (False, True):
                yield from groups(rows, count, width, text)


if __name__ == "__main__":
    report(run())
