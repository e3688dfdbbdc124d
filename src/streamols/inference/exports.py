"""A fit's numbers as other programs take them: JSON, and the plug-in attributes of maketables."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..inputs.outputs import as_texts, term_frame
from ..inputs.values import Data, Saved
from .diagnostics import keeps_order
from .distributions import ChiSquareTest, FTest
from .goodness_of_fit import FitStatistics
from .regression import Regression
from .two_stage import first_stage_tests

if TYPE_CHECKING:
    from .result import Result

_FIGURES = (
    *("nobs", "n_dropped", "n_missing", "n_late", "n_stray", "n_singletons", "rank", "absorbed", "df_resid"),
    *("df_inference", "l1", "l2", "ssr", "sigma2", "fvalue", "f_pvalue", *FitStatistics._fields),
)
_STATISTICS = {"N": "nobs", "r2": "rsquared_overall", "adj_r2": "rsquared_overall_adj", "ll": "llf"}


def _json_number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return (value if isinstance(value, int) else float(value)) if math.isfinite(value) else None


def _json_test(test: FTest | ChiSquareTest) -> Saved:
    return {name: _json_number(value) for name, value in test._asdict().items()}


def as_json(result: Result, regression: Regression, alpha: float) -> Saved:
    texts = dict(zip(result.names, as_texts(result.names), strict=True))
    content: Saved = {"target": str(result.target), "cov_type": result.cov_type}
    for name, column in regression.table(alpha).items():
        content[name] = {texts[label]: _json_number(value) for label, value in column.items()}
    lower, upper = content.pop("ci_lower"), content.pop("ci_upper")
    content |= {"conf_int": {text: [lower[text], upper[text]] for text in lower}, "alpha": float(alpha)}
    content |= {name: _json_number(getattr(result, name)) for name in _FIGURES}
    content |= {name: [texts[label] for label in getattr(result, name)] for name in ("aliased", "filled")}
    content["dropped"] = dict(zip(as_texts(list(result.dropped)), result.dropped.values(), strict=True))
    if absorbed := regression.absorbed:
        content["effects"] = dict(zip(absorbed.effects, absorbed.sizes, strict=True))
    if few := result.effective_clusters:
        content["effective_clusters"] = {texts[name]: count for name, count in few.items()}
    if keeps_order(regression):
        content["durbin_watson"] = _json_number(result.durbin_watson)
        content["acorr_ljungbox"] = _json_test(result.acorr_ljungbox())
    if regression.instruments:
        content["instruments"] = list(map(str, regression.instruments.excluded.values()))
        content["first_stage_f"] = {str(name): _json_test(f) for name, f in result.first_stage_f.items()}
        content["wu_hausman"] = _json_test(result.wu_hausman())
    return content | {"notes": result.notes}


def as_frame(regression: Regression, library: str, alpha: float) -> Data:
    columns = {name: list(column.values()) for name, column in regression.table(alpha).items()}
    return term_frame(regression.names, columns, library)


def maketables_coefficients(regression: Regression) -> Data:
    lower, upper = (bounds[regression.first :] for bounds in regression.bounds(0.1))
    table = as_frame(regression, "pandas", 0.05).set_axis(["b", "se", "t", "p", "ci95l", "ci95u"], axis=1)
    return table.assign(ci90l=lower, ci90u=upper)


def maketables_statistic(result: Result, regression: Regression, key: str) -> float | str | None:
    figures = {name: getattr(result, name) for name in _FIGURES} | {"se_type": result.cov_type}
    figures |= {theirs: figures[ours] for theirs, ours in _STATISTICS.items()}
    figures["rmse"] = math.sqrt(result.sigma2_ml)
    if regression.absorbed:
        figures |= {"r2_within": figures["rsquared"], "adj_r2_within": figures["rsquared_adj"]}
    if (clusters := regression.uncertainty.clusters) and regression.covariance.name == "cluster":
        figures |= {"se_type": f"by: {'+'.join(clusters)}", "n_clusters": min(clusters.values())}
    if regression.instruments and key == "fstat_1st":
        figures[key] = min(test.fvalue for test in first_stage_tests(regression, conditional=True).values())
    return None if (value := figures.get(key)) != value else value
