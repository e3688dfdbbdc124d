"""Reading formulas: odd names, refusals, limits and a fuzz test."""

import math
import os
import random
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from panels import panel

from streamols import OLS, regress
from streamols.data.formulas.formula import Formula
from streamols.errors import DataError, StreamolsError


@pytest.mark.parametrize(
    ("terms", "column", "label"),
    [
        ("`unit price (€)`", "unit price (€)", "unit price (€)"),
        ("`a:b`", "a:b", "`a:b`"),
        ("`y ~ 'x`", "y ~ 'x", "y ~ 'x"),
        ("abs(`2020 sales`)", "2020 sales", "abs(`2020 sales`)"),
        ("abs(yield)", "yield", "abs(yield)"),
        ("abs(Sepal.Length)", "Sepal.Length", "abs(Sepal.Length)"),
        ("abs(µ)", "µ", "abs(µ)"),
        ("abs(v1_)", "v1_", "abs(v1_)"),
        ("\n  abs(\n log )\n", "log", "abs(log)"),
        ("I(x^1)", "x", "I(x ^ 1)"),
        ("I(2*x^2/x/2)", "x", "I(2 * x ^ 2 / x / 2)"),
        ("C", "C", "C"),
    ],
)
def test_odd_names(terms, column, label):
    model = OLS(terms=terms)
    model.learn_many({column: [1, 2]}, [3, 5])
    model.learn_one({column: 4}, 9)
    assert model.weights == {label: 2}


def test_a_baseline_may_hold_any_text():
    model = OLS(terms="C(g, Treatment('b) ~ `c'))")
    model.learn_many({"g": ["a", "b) ~ `c"]}, [3, 5])
    assert model.intercept == 5


@pytest.mark.parametrize(
    "terms",
    [
        "center(x)",
        "scale(x)",
        "poly(x, 2)",
        "bs(x, df=4)",
        "bs(x, knots=[1])",
        "cr(x, df=3)",
        "I(x - np.mean(x))",
    ],
)
def test_transforms_of_the_whole_data_are_refused(terms):
    with pytest.raises(
        StreamolsError, match="depends on the whole data, so it would differ from batch to batch"
    ):
        OLS(terms=terms)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("", "empty"),
        ("y ~ x", "only what follows the ~"),
        ("x z", "an operator is missing before z"),
        ("x +", "a term is missing at the end"),
        ("(x", "matching"),
        ("`x", "never closed"),
        ("x$y", "backticks"),
        ("2020sales", "backticks"),
        (".", "dot"),
        ("2*x", "out of place"),
        ("(x - 1):z", "out of place"),
        ("x**2", r"I\(x \*\* 2\)"),
        ("x:--z", "a term is missing before -"),
        ("z + (x - 1)", "out of place"),
        ("x + z + (-z)", "nothing before it"),
        ("(x + z)**2**2", "whole number"),
        ("x & g", "not an operator"),
        ("(x | g)", "not an operator"),
        ("x | g | h", "streamols.regress"),
        ("x | d ~ z", "streamols.regress"),
        ("x |", "one is missing"),
        ("x | g ^", "one is missing"),
        ("| g", "for a constant alone, write 1"),
        *(
            (f"x | {effect}", "a fixed effect is a column")
            for effect in ("g:h", "g[x]", "log(g)", "1", "g - h")
        ),
        ("x | " + "+".join(f"g{n}" for n in range(33)), "limit of 32 fixed effects"),
        ("I(2)", "uses no column"),
        ("log(x, 2)", "1 unnamed argument"),
        ("lg(x)", "lg is not a function.*log"),
        ("log(C(g))", "cannot be an argument"),
        ("I(g < 'a')", "only be compared with a column"),
        ("I((g == 'a') * g)", "both as text and as a number"),
        ("C(g, Sum)", "only coding"),
        ("C(g, levels=[1, 2])", "no setting 'levels'"),
        ("poly(x, 99, raw=True)", "degree"),
        ("bs(x, knots=3, lower_bound=0, upper_bound=4)", "not valid"),
        ("`log(x)` + log(x)", "both be called"),
        ("Intercept", "own name"),
        (["x"], "must be text"),
    ],
)
def test_a_mistake_is_explained(terms, message):
    with pytest.raises(StreamolsError, match=message):
        OLS(terms=terms).learn_one({"Intercept": 1}, 1)


def test_features_and_terms_exclude_each_other():
    with pytest.raises(StreamolsError, match="not both"):
        OLS(["x"], terms="x")


@pytest.mark.parametrize(
    "code",
    [
        "open({path}, 'w')",
        "I(x + open({path}, 'w').write(''))",
        "np.save({path}, x)",
        "x.tofile({path})",
        "I((lambda: open({path}, 'w'))())",
        "{{open({path}, 'w')}}",
        "C(x, Treatment(open({path}, 'w')))",
        "poly(x, open({path}, 'w'), raw=True)",
        "I([open({path}, 'w') for a in x][0])",
    ],
)
def test_code_is_refused_and_never_run(code, tmp_path):
    with pytest.raises(StreamolsError):
        OLS(terms=code.format(path=repr(str(tmp_path / "made"))))
    assert not list(tmp_path.iterdir())


def names(count, joint=" + "):
    return joint.join(f"x{n}" for n in range(count))


TOO_MUCH = {
    "length": "x + " * 20_000 + "x",
    "brackets": "(" * 33 + "x" + ")" * 33,
    "calls": "abs(" * 5000 + "x" + ")" * 5000,
    "operations": f"I({names(300)})",
    "sum": names(4097),
    "product": f"({names(100)}):({names(100).replace('x', 'z')})",
    "factorial": names(40, "*"),
    "order": names(9, ":"),
    "power": f"({names(200)})**8",
    "tower": "(a + b)" + "**2" * 10_000,
    "repeats": f"({names(60)})**2" + "*x0" * 2000,
    "implied": " + ".join(":".join(f"C(x{n}_{k})" for k in range(8)) for n in range(20)),
    "columns": ":".join(f"poly(x{n}, 20, raw=True)" for n in range(8)),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_limits(case):
    with pytest.raises(StreamolsError, match="the limit of") as caught:
        OLS(terms=TOO_MUCH[case])
    assert len(str(caught.value)) < 300


def test_the_largest_sum_is_read():
    assert len(Formula(names(4096), sided=False).columns) == 4096


def test_both_sides():
    formula = Formula("log(`a~b` / n) ~ x:C(g) + C(x > 1) + C(n)")
    assert (formula.target, formula.terms) == ("log(`a~b` / n)", "x:C(g) + C(x > 1) + C(n)")
    assert (formula.columns, formula.target_columns) == (("x", "g", "n", "a~b"), ("a~b", "n"))
    assert formula.numbers == ("x", "a~b", "n")
    response = formula.response(pl.DataFrame({"a~b": [6, None], "n": [2, 1]}))
    np.testing.assert_allclose(response, [math.log(3), math.nan])
    with pytest.raises(DataError, match=r"row 1, column 'a~b': the term log.* undefined"):
        formula.response(pl.DataFrame({"a~b": [6, -1], "n": [2, 1]}))


@pytest.mark.parametrize("text", ["x", "~ x", "a + b ~ x", "C(y) ~ x", "y ~ x ~ z", "y - 1 ~ x"])
def test_the_left_side_is_one_number(text):
    with pytest.raises(StreamolsError):
        Formula(text)


def test_a_formula_does_not_import_pandas():
    code = "import sys, streamols; streamols.OLS(terms='a*b'); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


SEEDS = [
    "log(x) + I(x**2) + C(g) + x:z - 1",
    "(x + z + C(g, Treatment('b')))**2",
    "0 + `x`/C(z > 1)*np.where(z, {x}, -1e3)",
    "poly(x, 2, raw=True):bs(z, knots=[2], degree=1, lower_bound=0, upper_bound=5)",
    "Q('x') + I((x < 2) & (z != 1))",
    "I(g == 'a'):x + I((z & 2) > 0)",
]
SCRAPS = [
    *"()[]{}+-*/:^~%,.=<&|'\"`\\ \n\0é²01xg",
    "**",
    "C(",
    "I(",
    "Q(",
    "1e999",
    "True",
    "[]",
    "9" * 400,
    "%in%",
]
TRIALS = max(3000, int(os.environ.get("FUZZ_TRIALS", "0")))


def fuzzed(seeds, scraps):
    chance = random.Random(0)
    for _ in range(TRIALS):
        text = chance.choice(seeds)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = (
                text[:at] + chance.choice(scraps) * chance.randint(0, 1) + text[at + chance.randint(0, 3) :]
            )
        yield text


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_fuzzed_formulas_with_effects_instruments_and_targets_are_refused_or_ignore_the_rows_order():
    seeds = [
        "y ~ x | firm + year",
        "y + log(w) ~ x*C(city) | firm^region + `year`",
        "y ~ x | firm | d ~ z1 + z2",
        "y + v ~ 1 | d + d:x ~ z1*x",
        "I(y | 1) ~ I((t & 2) | (t > 3)) + I(city == 'a|b~') | year",
    ]
    rows, fitted = panel(200), 0
    for text in fuzzed(seeds, [*SCRAPS, *"|~^+" * 6, "|firm", "~z1", "+d", "+y", "-1", "-x", "^year", "+0"]):
        try:
            results = [regress(data, text, cluster="firm") for data in (rows, rows[::-1])]
        except StreamolsError:
            continue
        fitted += 1
        for ours, theirs in zip(*(r.values() if isinstance(r, dict) else [r] for r in results), strict=True):
            assert ours.params == pytest.approx(theirs.params, nan_ok=True), text
            assert ours.summary()
    assert TRIALS / 50 < fitted < TRIALS * 2 / 3


@pytest.mark.filterwarnings("error")
def test_fuzzed_formulas_are_refused_or_agree_by_row_and_by_batch():
    fitted, columns = 0, {"x": [1.0, 2.5, 3.0, 0.5], "z": [1, 2, 4, 3], "g": list("abab")}
    for text in fuzzed(SEEDS, SCRAPS):
        try:
            batch = OLS(terms=text)
            batch.learn_many(columns, [1, 2, 4, 8])
        except StreamolsError:
            continue
        single, fitted = OLS(terms=text), fitted + 1
        for n in range(4):
            single.learn_one({name: values[n] for name, values in columns.items()}, 2**n)
        assert single.weights == pytest.approx(batch.weights), text
    assert TRIALS / 30 < fitted < TRIALS * 2 / 3
