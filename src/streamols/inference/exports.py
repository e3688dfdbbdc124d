"""A fit's numbers as other programs take them: JSON, and the plug-in attributes of maketables."""

import math

from ..inputs.outputs import as_texts, term_frame
from ..inputs.values import Data, Saved
from .diagnostics import durbin_watson, keeps_order, ljung_box
from .distributions import ChiSquareTest, FTest
from .goodness_of_fit import fit_statistics, overall_test
from .regression import Regression
from .summary import notes_on
from .two_stage import first_stage_tests, wu_hausman

_COLUMNS = {
    "params": "b",
    "bse": "se",
    "tvalues": "t",
    "pvalues": "p",
    "ci_lower": "ci95l",
    "ci_upper": "ci95u",
}
_STATISTICS = {"N": "nobs", "r2": "rsquared_overall", "adj_r2": "rsquared_overall_adj", "ll": "llf"}


def _json_number(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return (value if isinstance(value, int) else float(value)) if math.isfinite(value) else None


def _json_test(test: FTest | ChiSquareTest) -> Saved:
    return {name: _json_number(value) for name, value in test._asdict().items()}


def _figures(regression: Regression) -> dict[str, float]:
    solution, ledger, overall = regression.solution, regression.schema.ledger, overall_test(regression)
    return {
        "nobs": solution.nobs,
        **{name: getattr(ledger, name) for name in ("n_dropped", "n_missing", "n_late", "n_stray")},
        "n_singletons": regression.n_singletons,
        "rank": solution.rank,
        "absorbed": solution.method.absorbed,
        "df_resid": solution.df_resid,
        "df_inference": regression.uncertainty.df,
        "l1": regression.penalty.l1,
        "l2": solution.method.l2,
        "ssr": solution.rss,
        "sigma2": solution.sigma2,
        "fvalue": overall.fvalue,
        "f_pvalue": overall.pvalue,
        **fit_statistics(regression)._asdict(),
    }


def as_json(regression: Regression, alpha: float) -> Saved:
    texts, dropped = (
        dict(zip(regression.names, as_texts(regression.names), strict=True)),
        regression.schema.ledger.dropped,
    )
    content: Saved = {"target": str(regression.schema.target), "cov_type": regression.covariance.name}
    for name, column in regression.table(alpha).items():
        content[name] = {texts[label]: _json_number(value) for label, value in column.items()}
    lower, upper = content.pop("ci_lower"), content.pop("ci_upper")
    content |= {"conf_int": {text: [lower[text], upper[text]] for text in lower}, "alpha": float(alpha)}
    content |= {name: _json_number(value) for name, value in _figures(regression).items()}
    content["aliased"], content["filled"] = (
        [texts[n] for n in ns] for ns in (regression.aliased, regression.filled)
    )
    content["dropped"] = dict(zip(as_texts(list(dropped)), dropped.values(), strict=True))
    if absorbed := regression.absorbed:
        content["effects"] = dict(zip(absorbed.effects, absorbed.sizes, strict=True))
    if few := regression.effective_clusters:
        content["effective_clusters"] = {texts[name]: count for name, count in few.items()}
    if keeps_order(regression):
        content["durbin_watson"] = _json_number(durbin_watson(regression))
        content["acorr_ljungbox"] = _json_test(ljung_box(regression))
    if regression.instruments:
        content["instruments"] = list(map(str, regression.instruments.excluded.values()))
        content["first_stage_f"] = {
            str(n): _json_test(test) for n, test in first_stage_tests(regression).items()
        }
        content["wu_hausman"] = _json_test(wu_hausman(regression))
    return content | {"notes": notes_on(regression)}


def as_frame(regression: Regression, library: str, alpha: float) -> Data:
    columns = {name: list(column.values()) for name, column in regression.table(alpha).items()}
    return term_frame(regression.names, columns, library)


def maketables_coefficients(regression: Regression) -> Data:
    lower, upper = (bounds[regression.first :] for bounds in regression.bounds(0.1))
    return as_frame(regression, "pandas", 0.05).rename(columns=_COLUMNS).assign(ci90l=lower, ci90u=upper)


def maketables_statistic(regression: Regression, key: str) -> float | str | None:
    figures: dict[str, float | str] = {**_figures(regression), "se_type": regression.covariance.name}
    figures |= {theirs: figures[ours] for theirs, ours in _STATISTICS.items()}
    figures["rmse"] = math.sqrt(fit_statistics(regression).sigma2_ml)
    if regression.absorbed:
        figures |= {"r2_within": figures["rsquared"], "adj_r2_within": figures["rsquared_adj"]}
    if (clusters := regression.uncertainty.clusters) and regression.covariance.name == "cluster":
        figures |= {"se_type": f"by: {'+'.join(clusters)}", "n_clusters": min(clusters.values())}
    if regression.instruments and key == "fstat_1st":
        figures[key] = min(test.fvalue for test in first_stage_tests(regression, conditional=True).values())
    return None if (value := figures.get(key)) != value else value
