"""An A/B test with covariate adjustment and robust errors, from shards that are never in memory together.

Each shard of users is summarised where it lies, and only the summaries travel. Spending before the test
explains much of the spending during it, so adjusting for it narrows the interval. The variance differs
between users and between arms, so the standard errors are HC1.

Then the readout of another test: every metric by every country, clustered by user, with Holm's p-values.
"""

import numpy as np
import polars as pl

from streamols import OLS, from_bytes, regress

TRUE_LIFT, SHARDS, USERS = 0.25, 8, 50_000


def summarise_shard(seed: int) -> bytes:
    rng = np.random.default_rng(seed)
    treated = rng.random(USERS) < 0.1
    before = rng.gamma(2.0, 10.0, USERS)
    noise = rng.normal(size=USERS) * np.sqrt(before) * (1 + treated)
    spend = 2 + 0.9 * before + TRUE_LIFT * treated + noise

    model = OLS(terms="treated * before", target="spend", fourth_moments=True)
    model.learn_many({"treated": treated.astype(float), "before": before}, spend)
    return model.to_bytes()


def visits(seed: int) -> pl.DataFrame:
    """A shard of 5,000 users' visits. The treatment adds 1 to spending in Peru, and does nothing else."""
    rng = np.random.default_rng(seed)
    user = rng.integers(0, 5000, 20_000)
    treated, country = user % 2, np.array(["India", "Norway", "Peru"])[user % 3]
    habit, clicks = rng.normal(size=5000)[user], rng.poisson(3, len(user))
    spend = rng.normal(20 + 3 * habit + treated * (country == "Peru"), 5)
    rating = np.where(
        rng.random(len(user)) < 0.1, rng.normal(4 + habit / 4, 0.5), np.nan
    )  # few visits give one
    columns = {"user": user + 5000 * seed, "treated": treated, "country": country}
    return pl.DataFrame(columns | {"spend": spend, "clicks": clicks, "rating": rating})


def print_readout() -> None:
    shards = [visits(seed) for seed in range(SHARDS)]  # or a glob of files, or a Dask or Spark frame
    results = regress(
        shards, "spend + clicks + rating ~ treated", by="country", cluster="user", missing="drop"
    )
    table = results.to_frame(adjust="holm").filter(term="treated").sort("country", maintain_order=True)
    with pl.Config(float_precision=3, tbl_hide_dataframe_shape=True, tbl_formatting="ASCII_MARKDOWN"):
        print(table.select("country", "target", "params", "bse", "pvalues", "pvalues_adjusted", "nobs"))


def main() -> None:
    model = sum(from_bytes(summarise_shard(seed)) for seed in range(SHARDS))
    adjusted = model.result(cov_type="HC1")
    print(adjusted.summary(), end="\n\n")

    # Each arm has its own slope, so the average lift is the gap between the arms at the average user.
    average = adjusted.refit([], target="before").params["Intercept"]
    lift = {"treated": 1.0, "treated:before": average}
    estimates = {
        "difference in means, HC1": adjusted.refit(["treated"]).t_test("treated"),
        "adjusted, HC1": adjusted.t_test(lift),
        "adjusted, classical (too narrow)": model.result().t_test(lift),
    }
    print(f"The true lift is {TRUE_LIFT}.")
    for name, test in estimates.items():
        interval = f"{test.ci_lower:6.3f} to {test.ci_upper:.3f}"
        print(f"{name:>34}: {test.effect:.3f}, 95% interval {interval}, p = {test.pvalue:.2g}")
    print(f"\n{adjusted.assumptions()}\n")
    print_readout()


if __name__ == "__main__":
    main()
