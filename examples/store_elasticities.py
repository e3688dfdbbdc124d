"""A price elasticity for each store, merged from states saved day by day."""

import tempfile
from pathlib import Path

import numpy as np

from streamols import OLS, Grouped, load

rng = np.random.default_rng(0)
STORES = np.array(["Airport", "Centre", "Harbour", "Mall", "Station"])
ELASTICITIES, SIZES = np.array([-0.4, -1.1, -1.5, -2.0, -0.8]), np.array([6.0, 5.5, 5.0, 7.0, 4.5])


def fit_day() -> Grouped:
    """One day's sales. Not every store opens every day."""
    store = rng.choice(rng.choice(5, 4, replace=False), 400)
    price = rng.uniform(2, 6, 400)
    log_units = SIZES[store] + ELASTICITIES[store] * np.log(price) + rng.normal(0, 0.3, 400)
    groups = Grouped(OLS(terms="log(price)", target="log(units)"), by="store")
    groups.learn_many({"store": STORES[store], "price": price}, log_units)
    return groups


with tempfile.TemporaryDirectory() as folder:
    for day in range(28):
        fit_day().save(Path(folder, f"day{day}.ols"))
    month = sum(load(path) for path in Path(folder).glob("day*.ols"))

print(month.results().select("store", "nobs", "params.log(price)", "bse.log(price)").sort("store"))
print("\nOne elasticity for all, with a constant for each store:")
print(month.within(cov_type="cluster").summary())
