"""An A/B test with covariate adjustment and robust errors, from shards that are never in memory together.

Each shard of users is summarised where it lies, and only the summaries travel. Spending before the test
explains much of the spending during it, so adjusting for it narrows the interval. The variance differs
between users and between arms, so the standard errors are HC1.
"""

import numpy as np

from streamols import OLS, from_bytes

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
    print(f"\n{adjusted.assumptions()}")


if __name__ == "__main__":
    main()
