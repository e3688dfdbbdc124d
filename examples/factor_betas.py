"""Rolling factor betas for many assets: backfilled from history, and then continued tick by tick."""

import numpy as np
import polars as pl

from streamols import Grouped, RollingOLS

ASSETS, DAYS, LIVE_DAYS = 500, 400, 20
rng = np.random.default_rng(0)
true_betas = rng.normal([1.0, 0.0], 0.4, (ASSETS, 2))


def trading_day(day):
    market, size = rng.normal(0, 0.01, 2)
    date = np.datetime64("2025-01-01") + day
    rows = {"asset": np.arange(ASSETS), "date": np.full(ASSETS, date), "market": market, "size": size}
    return pl.DataFrame(rows | {"excess": true_betas @ [market, size] + rng.normal(0, 0.01, ASSETS)})


history = pl.concat(trading_day(day) for day in range(DAYS))
model = RollingOLS("252d", ["market", "size"], half_life="90d", time="date", min_periods=60)
fleet = Grouped(model, by="asset")

# The backtest: each day's betas and prediction use only the returns of earlier days.
path = fleet.learn_path(history, history["excess"], delay="1d")
backtest = history.hstack(path.to_frame())
print(backtest.filter(asset=0).select("date", "params.market", "params.size", "prediction").tail(3))

# The same state then runs live. Asset 0 stops trading.
for day in range(DAYS, DAYS + LIVE_DAYS):
    tick = trading_day(day).filter(pl.col("asset") > 0)
    hedged = tick["excess"] - fleet.predict_many(tick)
    fleet.learn_many(tick, tick["excess"])
print(f"on the last day, hedging left a spread of {hedged.std():.4f}, from {tick['excess'].std():.4f}")

delisted = fleet.expire(before=tick["date"][0])
betas = fleet.results()
error = np.abs(betas["params.market"] - true_betas[betas["asset"], 0]).to_numpy().mean()
print(f"delisted: {delisted.keys()}; the other {len(fleet)} market betas are off by {error:.3f} on average")
