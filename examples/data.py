"""Print sales.csv, the made-up daily sales of four stores that the README and the manual fit.

revenue = 5000 - 400 price + 2.5 ads + 12 temperature + a store's own level + noise of deviation 150
"""

from datetime import date

import numpy as np
import polars as pl

LEVELS = {"east": -60, "north": 90, "south": 0, "west": -30}
DAYS = pl.date_range(date(2025, 3, 1), date(2025, 4, 29), eager=True)


def sales() -> pl.DataFrame:
    rng = np.random.default_rng(7)
    rows = (
        DAYS.to_frame("date").join(pl.DataFrame({"store": list(LEVELS)}), how="cross").sort("date", "store")
    )
    n = rows.height
    price, ads = rng.uniform(3, 6, n).round(2), rng.gamma(4, 50, n).round()
    temperature = rng.normal(14, 5, n).round(1)
    level = np.array([LEVELS[store] for store in rows["store"]])
    revenue = 5000 - 400 * price + 2.5 * ads + 12 * temperature + level + rng.normal(0, 150, n)
    return rows.with_columns(
        price=price,
        ads=ads.astype(int),
        temperature=pl.Series(temperature).scatter([17, 101, 102], None),
        revenue=revenue.round(2),
    )


if __name__ == "__main__":
    print(sales().write_csv(), end="")
