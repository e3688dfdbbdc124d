"""Daily states in Parquet, sliced with DuckDB, with one bad day taken back. The rows are never kept."""

import datetime as dt
import tempfile

import duckdb
import numpy as np
import polars as pl

from streamols import OLS, Grouped

ROWS_A_DAY, BAD_DAY = 20_000, dt.date(2026, 3, 17)
rng = np.random.default_rng(0)


def readings(day):
    """Made-up meter readings: the load rises by 2 for each degree. On the bad day, degrees came in Fahrenheit."""
    site, degrees = rng.integers(0, 30, ROWS_A_DAY), rng.normal(15, 6, ROWS_A_DAY)
    load = 100 + site + 2 * degrees + rng.normal(0, 5, ROWS_A_DAY)
    reported = degrees * 1.8 + 32 if day == BAD_DAY else degrees
    return pl.DataFrame({"site": site, "day": day, "degrees": reported, "load": load})


def slope(sites):
    fit = sites.within(cov_type="cluster")
    return f"{fit.params['degrees']:.3f} ± {fit.bse['degrees']:.3f} from {fit.nobs:,} rows"


with tempfile.TemporaryDirectory() as folder:
    for day in pl.date_range(dt.date(2026, 3, 1), dt.date(2026, 3, 31), eager=True):
        states, rows = Grouped(OLS(["degrees"]), by=["site", "day"]), readings(day)
        states.learn_many(rows, rows["load"])
        states.to_table().write_parquet(f"{folder}/{day}.parquet")
    stored = duckdb.read_parquet(f"{folder}/*.parquet")

    def by_site(condition):
        return Grouped.from_table(stored.filter(condition).pl(), by="site")

    print("weekends at ten sites:", slope(by_site("site < 10 and isodow(day) > 5")))
    month = by_site("true")
    print("the month:", slope(month))
    month -= by_site(f"day = '{BAD_DAY}'")
    print("the month without the bad day:", slope(month))
