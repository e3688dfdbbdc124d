"""Formulas beside statsmodels' formula interface, and single rows beside river's one-hot pipeline."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.formula.api as smf
from river import compose, linear_model, preprocessing
from timing import Comparison, best_times, compare, report

from streamols import OLS


def sample(rows: int, levels: int = 50) -> pd.DataFrame:
    random = np.random.default_rng(0)
    cities = random.integers(levels, size=rows)
    x, z = random.uniform(1, 2, rows), random.normal(size=rows)
    names = np.array([f"city {n}" for n in range(levels)])
    y = x + z + cities / levels + random.normal(size=rows)
    return pd.DataFrame({"x": x, "z": z, "city": names[cities], "y": y})


def batches(title: str, terms: str, text: pd.DataFrame, target: float | None) -> Iterator[Comparison]:
    """statsmodels gets the same kind of column, always from pandas."""
    for kind, frame in (("text", text), ("categorical", text.astype({"city": "category"}))):

        def ours(data: pd.DataFrame | pl.DataFrame) -> dict:
            model = OLS(terms=terms)
            model.learn_many(data, data["y"])
            return model.result().params

        def theirs(frame: pd.DataFrame = frame) -> dict:
            return smf.ols(f"y ~ {terms}", frame).fit().params.to_dict()

        frames = {"pandas": frame, "polars": pl.from_pandas(frame)}
        works = {name: lambda data=data: ours(data) for name, data in frames.items()}
        times = best_times({**works, "statsmodels": theirs}, rounds=2)
        rows = len(frame)
        for name in frames:
            work = f"{title}, {rows:,} rows, {name} {kind}"
            yield Comparison(work, times[name] / rows, "statsmodels", times["statsmodels"] / rows, target)


def single_rows(terms: str, predict: bool) -> Comparison:
    frame = sample(10_000)
    rows = list(zip(frame.drop(columns="y").to_dict("records"), frame["y"].tolist(), strict=True))

    def stream(model: OLS | compose.Pipeline) -> None:
        for x, y in rows:
            if predict:
                model.predict_one(x)
            model.learn_one(x, y)
        model.predict_one(x)

    def pipeline() -> compose.Pipeline:
        features = compose.Select("x", "z") + (
            compose.Select("city") | preprocessing.OneHotEncoder(drop_zeros=True)
        )
        return features | linear_model.LinearRegression()

    return compare(
        f"{'predict then learn' if predict else 'learn_one'}, `{terms}`",
        lambda: stream(OLS(terms=terms)),
        {"river OneHotEncoder and SGD": lambda: stream(pipeline())},
        len(rows),
    )


def run() -> Iterator[Comparison]:
    for rows in (1_000, 100_000):
        yield from batches("a 50-level category", "x + z + C(city)", sample(rows), 5)
    yield from batches(
        "a slope for each of 10 levels", "np.log(x)*C(city) + I(z**2)", sample(100_000, 10), None
    )
    yield single_rows("x + z + C(city)", predict=False)
    yield single_rows("log(x) + I(z**2) + C(city)", predict=False)
    yield single_rows("x + z + C(city)", predict=True)


if __name__ == "__main__":
    report(run())
