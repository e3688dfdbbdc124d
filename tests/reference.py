"""What the tests compare with: least squares in rational arithmetic, hard problems and NIST's data."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
NIST_DEGREES = {"Norris": 1, "Pontius": 2, "Filip": 10} | {f"Wampler{i}": 5 for i in range(1, 6)}
GENERATED = ("epoch-seconds", "epoch-ns", "tight-fit", "mixed-scales", "near-collinear")
HARD_CASES = (*NIST_DEGREES, "Longley", *GENERATED)

# The small case of the docs: intercept 7/5, slope 4/5, RSS 18/5.
B_X, B_Y = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])


def shared_file(*parts):
    path = SHARED_DATA.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"the reference data is not at ../shared/data/{'/'.join(parts)}")
    return path


def rational(array):
    """An object array of the exact values of floats."""
    array = np.asarray(array, dtype=float)
    return np.array([Fraction(v) for v in array.ravel().tolist()], dtype=object).reshape(array.shape)


def exact_gram(Z, w=None):
    """Z'WZ as fractions, summed in integers for speed."""

    def integers(column):
        ratios = [v.as_integer_ratio() for v in column.tolist()]
        scale = max(denominator for _, denominator in ratios)
        return np.array([n * (scale // d) for n, d in ratios], dtype=object), scale

    columns = [integers(column) for column in np.asarray(Z, dtype=float).T]
    weights, weight_scale = (1, 1) if w is None else integers(np.asarray(w, dtype=float))
    return np.array(
        [[Fraction((a * weights) @ b, s * t * weight_scale) for b, t in columns] for a, s in columns]
    )


def exact_inverse(matrix):
    size = len(matrix)
    both = np.hstack([matrix, rational(np.eye(size))])
    for i in range(size):
        both[i] /= both[i, i]
        for j in range(size):
            if j != i:
                both[j] -= both[j, i] * both[i]
    return both[:, size:]


@dataclass
class Truth:
    params: list  # the intercept first
    bse: list
    sigma2: float
    exact_params: np.ndarray


def exact_fit(X, y, w=None, intercept=True):
    """The fit of a full-rank design, each number rounded once at the end."""
    gram = exact_gram(np.column_stack([np.ones(len(y))] * intercept + [X, y]), w)
    inverse = exact_inverse(gram[:-1, :-1])
    params = inverse @ gram[:-1, -1]
    df = (len(y) if w is None else int(np.count_nonzero(w))) - len(params)
    sigma2 = (gram[-1, -1] - params @ gram[:-1, -1]) / df if df else math.nan
    bse = [math.sqrt(sigma2 * v) for v in inverse.diagonal()]
    return Truth([float(v) for v in params], bse, float(sigma2), params)


def digits(values, truths):
    """Correct digits of the worst value, at most 16; the absolute error counts where the truth is 0."""
    errors = [abs(v - t) / (abs(t) or 1.0) for v, t in zip(values, truths, strict=True)]
    return -math.log10(max(*errors, 1e-16)) if all(map(math.isfinite, errors)) else 0.0


def fit_digits(result, truth):
    """Correct digits of the worst of a result's coefficients, standard errors and sigma2."""
    ours = [*result.params.values(), *result.bse.values(), result.sigma2]
    return digits(ours, [*truth.params, *truth.bse, truth.sigma2])


def nist(name):
    table = np.loadtxt(shared_file("nist", f"{name}.dat"), skiprows=60)
    y, X = table[:, 0], table[:, 1:]
    return (X ** np.arange(1, NIST_DEGREES[name] + 1) if name in NIST_DEGREES else X), y


@cache
def hard_case(name):
    """A full-rank problem with an intercept, on which float64 co-moments lose digits."""
    if name == "Longley":
        from statsmodels.datasets import longley

        data = longley.load_pandas()
        return data.exog.to_numpy(copy=True), data.endog.to_numpy(copy=True)
    if name in ("Wampler1", "Wampler2"):  # polynomials with no noise
        ratio = Fraction(1, 1 if name == "Wampler1" else 10)
        y = [float(sum((ratio * x) ** power for power in range(6))) for x in range(21)]
        return np.arange(21.0)[:, None] ** np.arange(1, 6), np.array(y)
    if name not in GENERATED:
        return nist(name)
    t, (u, noise, other) = np.arange(3000.0), np.random.default_rng(1).normal(size=(3, 3000))
    return {
        "epoch-seconds": (np.c_[1.7e9 + t, u], 2 * t + u + noise),
        "epoch-ns": (np.c_[1.7e18 + 1e9 * t, u], 2 * t + u + noise),
        "tight-fit": (np.c_[t], 3 + 2 * t + 1e-4 * noise),
        "mixed-scales": (np.c_[1e7 * u, 1e-9 * noise], u + noise + other),
        "near-collinear": (np.c_[u, u + 1e-6 * noise], u + other),
    }[name]


def as_rows(X):
    """An array's rows as dicts, with the names that its columns get in a batch."""
    return [dict(enumerate(row)) for row in np.column_stack([X]).tolist()]


def learned(model, X, y, w=None, **more):
    model.learn_many(X, y, w, **more)
    return model


def learned_by_row(model, X, y, w=None):
    for x, target, weight in zip(as_rows(X), y, np.ones(len(y)) if w is None else w, strict=True):
        model.learn_one(x, target, weight)
    return model
