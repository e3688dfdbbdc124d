"""A billion rows in flat memory with every digit, and the stated limits at their edges."""

import resource
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

from streamols import OLS, StreamolsError, from_bytes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from reference import digits, exact_gram, exact_inverse, rational

BATCH, BATCHES = 1_000_000, 1000


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def billion_rows():
    """Each batch is the first moved along in time, exactly, so that the true sums follow from the first's."""
    t, (u, noise) = np.arange(BATCH), np.random.default_rng(0).integers(-(2**20), 2**20, (2, BATCH)) / 2**19
    first, step = np.column_stack([np.ones(BATCH), 1.7e9 + t, u, 2 * t + u + noise]), [0, BATCH, 0, 2 * BATCH]
    model, gram, own, started, peaks = OLS(), 0, exact_gram(first), time.perf_counter(), {}
    for batch in range(BATCHES):
        rows = first + np.multiply(step, batch)
        model.learn_many(rows[:, 1:3], rows[:, 3])
        move = rational(np.eye(4))
        move[:, 0] += np.array([Fraction(value * batch) for value in step])
        gram += move @ own @ move.T
        peaks[batch + 1] = peak_megabytes()
    inverse = exact_inverse(gram[:3, :3])
    params = inverse @ gram[:3, 3]
    sigma2 = (gram[3, 3] - params @ gram[:3, 3]) / (BATCH * BATCHES - 3)
    result = model.result()
    yield (
        f"{result.nobs:,} rows with a timestamp, their making included",
        f"{time.perf_counter() - started:.0f} s",
    )
    yield "peak memory after 10 million rows, and after all", f"{peaks[10]:.0f} MB, {peaks[BATCHES]:.0f} MB"
    correct = digits(result.params.values(), map(float, params)), digits([result.sigma2], [float(sigma2)])
    yield (
        "correct digits of the coefficients, and of sigma2 (1e-18 of y's variance)",
        "{:.1f}, {:.1f}".format(*correct),
    )


def limits():
    rng = np.random.default_rng(0)
    for name, model, width in (
        ("features", OLS(), 4096),
        ("features with fourth moments", OLS(fourth_moments=True), 50),
    ):
        X, started = rng.normal(size=(5000, width + 1)), time.perf_counter()
        model.learn_many(X[:, :-1], X[:, 0] + X[:, -1])
        result = from_bytes(model.to_bytes()).result("HC1" if model.fourth_moments else "nonrobust")
        assert abs(result.params[0] - 1) < 5 * result.bse[0]
        yield (
            f"{width:,} {name}: learn 5,000 rows, save, load, standard errors",
            f"{time.perf_counter() - started:.1f} s, peak {peak_megabytes():,.0f} MB",
        )
        started = time.perf_counter()
        try:
            model.learn_many(X, X[:, 0])
        except StreamolsError:
            yield "one more is refused in", f"{1000 * (time.perf_counter() - started):.0f} ms"
        else:
            raise AssertionError("a feature past the limit was learned")
    model, started = OLS(), time.perf_counter()
    try:
        for user in range(5000):
            model.learn_one({f"user{user}": 1.0}, 1.0)
    except StreamolsError:
        yield (
            f"an ID as a key, row by row, is refused at row {user + 1:,} after",
            f"{time.perf_counter() - started:.1f} s",
        )


if __name__ == "__main__":
    print("| trial | result |\n|---|---|")
    for part in (billion_rows, limits):
        for trial, outcome in part():
            print(f"| {trial} | {outcome} |", flush=True)
