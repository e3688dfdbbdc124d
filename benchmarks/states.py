"""States as data: tables of them, rollups and taking rows back."""

import numpy as np
import polars as pl
from timing import Comparison, best_times, compare, report

from streamols import OLS, Grouped, from_bytes

FEATURES = ["a", "b", "c"]


def hourly(sites, hours, rows_each=8):
    rng, count = np.random.default_rng(0), sites * hours * rows_each
    keys = np.arange(count) // rows_each
    rows = pl.DataFrame(rng.normal(size=(count, 4)), [*FEATURES, "y"]).with_columns(
        site=keys // hours, hour=keys % hours
    )
    groups = Grouped(OLS(FEATURES), ["site", "hour"])
    groups.learn_many(rows, rows["y"])
    return groups, rows


def by_loop(models):
    totals = {}
    for (site, _), model in models:
        opened = from_bytes(model.to_bytes())
        if site in totals:
            totals[site] += opened
        else:
            totals[site] = opened
    return totals


def run():
    for sites, hours in ((100, 100), (10_000, 100)):
        groups, _ = hourly(sites, hours)
        # The loop's cost for each state does not depend on their number.
        sample = list(hourly(100, hours)[0].items())
        times = best_times(
            {
                "table": lambda groups=groups: Grouped.from_table(groups.to_table()).rollup("site"),
                "by": lambda groups=groups: Grouped.from_table(groups.to_table(), by="site"),
                "loop": lambda sample=sample: by_loop(sample),
            }
        )
        peer = "a loop over `to_bytes`, `from_bytes` and `+=`", times["loop"] / len(sample)
        for name, how in (("table", "`from_table`, `rollup`"), ("by", "`from_table(by=)`")):
            work = f"{len(groups):,} states: `to_table`, {how}"
            yield Comparison(work, times[name] / len(groups), *peer, 50 if sites > 100 else None, "state")
    groups, rows = hourly(1000, 10, 200)
    day = rows.filter(hour=3)
    others = rows.filter(pl.col("hour") != 3)
    yield compare(
        "take a tenth of 2,000,000 rows back from 10,000 groups",
        lambda: groups.clone(include_attributes=True).unlearn_many(day, day["y"]),
        {"learning the others afresh": lambda: groups.clone().learn_many(others, others["y"])},
        unit="correction",
    )


if __name__ == "__main__":
    report(run())
