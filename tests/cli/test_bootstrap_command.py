"""CR3, --bootstrap and event studies on the command line."""

import json

import pytest
from panels import panel

from streamols import regress

ROWS = panel()


def test_merged_shards_give_what_the_rows_do(run):
    expected = regress(ROWS, "y ~ x + z1 | year", cluster="firm", cov_type="CR3")
    model, asked = (
        ["--formula", "y ~ x + z1", "--cluster", "firm", "--fixed-effects", "year"],
        ["--cov", "CR3"],
    )
    asked += ["--bootstrap", "z1", "--reps", "999", "--seed", "3"]
    for name, part in ("a", ROWS[:200]), ("b", ROWS[200:]):
        part.to_csv(f"{name}.csv", index=False)
        run("fit", f"{name}.csv", *model, "--save", f"{name}.ols")
    for command in ["fit", "a.csv", "b.csv", *model], ["merge", "b.ols", "a.ols"]:
        content = json.loads(run(*command, *asked, "--json").out)
        test = expected.wild_bootstrap("z1", reps=999, seed=3)._asdict()
        assert content["bse"] == pytest.approx(expected.bse)
        assert content["wild_bootstrap"] == [pytest.approx({"test": "z1", **test})]
    assert "Wild cluster bootstrap" in run(*command, *asked).out


def test_an_event_study_is_drawn_against_time(run):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    ROWS.to_csv("rows.csv", index=False)
    run("fit", "rows.csv", "--formula", "y ~ i(year, z1, ref=2005) | firm", "--plot", "study.png")
    assert pyplot.gcf().axes[0].get_xlabel() == "year"
    pyplot.close("all")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--bootstrap x", "clustered in one way"),
        ("--cluster firm --bootstrap x --csv", "use --json"),
        ("--cluster firm --reps 9", "are for --bootstrap"),
        ("--unit firm", "is for Newey-West"),
    ],
)
def test_options_that_do_not_fit_are_refused(run, options, words):
    ROWS.to_csv("rows.csv", index=False)
    assert words in run("fit", "rows.csv", "--formula", "y ~ x", *options.split(), status=1).err
