"""A model's first rows, with and without `min_periods`, beside river's defaults on the data that river ships."""

import numbers

from river import datasets, evaluate, linear_model, metrics, preprocessing, time_series

from streamols import OLS

REGRESSORS = {
    "river's default": lambda: preprocessing.StandardScaler() | linear_model.LinearRegression(),
    "`OLS()`": OLS,
    "`OLS(min_periods=60)`": lambda: OLS(min_periods=60),
}


def forecasting(series, **orders):
    def error(regressor):
        model, mean = time_series.SNARIMAX(**orders, regressor=regressor), metrics.MAE()
        for place, (_, y) in enumerate(series):
            if place > model.differencer.n_required_past_values:
                mean.update(y, model.forecast(1)[0])
            model.learn_one(y)
        return mean.get()

    return error


def regression(dataset):
    rows = [({k: v for k, v in x.items() if isinstance(v, numbers.Number)}, y) for x, y in dataset]
    return lambda regressor: evaluate.progressive_val_score(rows, regressor, metrics.MAE()).get()


def tasks():
    airline = datasets.AirlinePassengers()
    return {
        "AirlinePassengers, SNARIMAX(12, 1, 0)": forecasting(airline, p=12, d=1, q=0),
        "AirlinePassengers, SNARIMAX(12, 1, 12)": forecasting(airline, p=12, d=1, q=12),
        "the same, with a seasonal difference": forecasting(airline, p=12, d=1, q=12, m=12, sd=1),
        "WaterFlow, SNARIMAX(24, 1, 0)": forecasting(datasets.WaterFlow(), p=24, d=1, q=0),
        **{
            name: regression(getattr(datasets, name)())
            for name in ("ChickWeights", "SP500Stocks", "TrumpApproval")
        },
    }


if __name__ == "__main__":
    print(f"| mean absolute error, one step ahead | {' | '.join(REGRESSORS)} |\n|---|--:|--:|--:|")
    for name, error in tasks().items():
        print(f"| {name} | {' | '.join(f'{error(make()):.3g}' for make in REGRESSORS.values())} |")
