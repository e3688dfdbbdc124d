"""Map-reduce: each process fits one shard and sends back a state of a few hundred bytes."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

from streamols import OLS

ROWS = 500_000


def fit_shard(day: int) -> OLS:
    """A day of meter readings, where power = 40 + 1.5·load, drifting up by 1e-6 a second."""
    rng = np.random.default_rng(day)
    elapsed = 86_400 * (day + rng.random(ROWS))
    load = rng.uniform(0, 100, ROWS)
    power = 40 + 1.5 * load + 1e-6 * elapsed + rng.normal(0, 2, ROWS)
    model = OLS(target="power")
    model.learn_many({"time": 1.7e9 + elapsed, "load": load}, power)
    return model


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(fit_shard, range(8)))
    print(total.result().summary())
    print(f"{total.result().nobs:,} rows in a state of {len(total.to_bytes())} bytes")
