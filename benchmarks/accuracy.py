"""Correct digits beside the peers', and the drift detector's false alarms and the decayed intervals' coverage.

python benchmarks/accuracy.py [PICTURE]
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds as pds
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

from streamols import OLS, DecayingOLS, ResidualDrift

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference import GENERATED, HARD_CASES, SHARED_DATA, digits, exact_fit, hard_case, learned


def by_polars_ds(X, y):
    frame = pl.DataFrame(X)
    fit = frame.with_columns(y=y).select(pds.lin_reg(*frame.columns, target="y", add_bias=True)).item()
    return np.full(X.shape[1] + 1, np.nan) if fit is None else np.roll(fit, 1)  # None where it finds no fit


def by_scikit_learn(X, y):
    model = LinearRegression().fit(X, y)
    return [model.intercept_, *model.coef_]


FITTERS = {
    "streamols": lambda X, y: learned(OLS(), X, y).result().params.values(),
    "statsmodels": lambda X, y: sm.OLS(y, sm.add_constant(X)).fit().params,
    "scikit-learn": by_scikit_learn,
    "polars-ds": by_polars_ds,
}


def correct_digits():
    table = {}
    for case in HARD_CASES if SHARED_DATA.exists() else GENERATED:
        X, y = hard_case(case)
        table[case] = [digits(fit(X, y), exact_fit(X, y).params) for fit in FITTERS.values()]
    return {case: np.maximum(row, 0) for case, row in table.items()}


def rows_between_false_alarms(every, length=3_000_000):
    x, noise = np.random.default_rng(0).normal(size=(2, length))
    detector, alarms = ResidualDrift(every), 0
    for residual in OLS().learn_path(x, x + noise, residuals=True).residuals.tolist():
        detector.update(residual)
        alarms += detector.drift_detected
    return length / alarms


def decay(half_life, trials=20_000):
    """The mean of sigma2 over the truth, and how often 95% intervals hold the true slope."""
    rng, model, seen = np.random.default_rng(0), DecayingOLS(half_life), []
    for _ in range(trials):
        X = rng.normal(size=(8 * half_life, 2))
        result = learned(model, X, X @ [2, -1] + rng.normal(size=len(X))).result()
        low, high = result.conf_int()[0]
        seen.append((result.sigma2, low < 2 < high))
    return np.mean(seen, axis=0)


def draw(table, path):
    from matplotlib import pyplot

    figure, panel = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    styles = zip(FITTERS, "osD^", ("#1f5fa8", "#c0392b", "#d68910", "#777777"), strict=True)
    for column, (name, marker, colour) in enumerate(styles):
        size = 70 if name == "streamols" else 24
        panel.scatter(
            [row[column] for row in table.values()], list(table), size, colour, marker=marker, label=name
        )
    panel.set(xlabel="correct digits of the worst coefficient", xlim=(-0.5, 16.5))
    panel.invert_yaxis()
    panel.grid(axis="y", color="#eeeeee")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peers' warnings about these problems
    table = correct_digits()
    print(f"| case | {' | '.join(FITTERS)} |\n|---|{'--:|' * len(FITTERS)}")
    for case, row in table.items():
        print(f"| {case} | {' | '.join(f'{value:.1f}' for value in row)} |")
    print("\n| `false_alarm_every` | measured rows between alarms |\n|--:|--:|")
    for every in (100, 1000, 10_000):
        print(f"| {every:,} | {rows_between_false_alarms(every):,.0f} |")
    print("\n| half-life in rows | mean sigma2 / σ² | coverage of 95% intervals |\n|--:|--:|--:|")
    for half_life in (3, 10, 30):
        print("| {} | {:.3f} | {:.1%} |".format(half_life, *decay(half_life)))
    if len(sys.argv) > 1:
        draw(table, sys.argv[1])
