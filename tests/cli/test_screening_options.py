"""`--outliers` and `--drift`, on files and on Kafka."""

import json

import pandas as pd
import pytest
from dirty_streams import dirty
from engine_cases import require_engine

from streamols import OLS, DecayingOLS, Grouped, ResidualDrift, load


@pytest.fixture
def rows():
    data = dirty("spikes", length=400)
    rows = pd.DataFrame(data.X, columns=["a", "b"]).assign(y=data.y, key=[1, 2] * 200, is_dirty=data.is_dirty)
    rows.drop(columns="is_dirty").to_csv("rows.csv", index=False)
    return rows


def test_a_fit_is_that_of_the_clean_rows(run, rows):
    output = run(
        "fit",
        "rows.csv",
        "--target",
        "y",
        "--features",
        "a,b",
        "--outliers",
        "drop",
        "--cov",
        "HC1",
        "--json",
    )
    clean, truth, report = rows[~rows.is_dirty], OLS(fourth_moments=True), json.loads(output.out)
    truth.learn_many(clean[["a", "b"]], clean.y)
    assert report["bse"] == pytest.approx(truth.result("HC1").bse, 1e-11)
    assert report["n_outliers"] == rows.is_dirty.sum()
    assert f"{rows.is_dirty.sum()} outlying" in output.err


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        (["--target", "y", "--cluster", "key"], "clusters"),
        (["--target", "y", "--cov", "HC3"], "second pass"),
        (["--formula", "y ~ 1 | a ~ b"], "no instruments"),
    ],
)
def test_what_would_judge_other_rows_is_refused(run, rows, more, reason):
    assert reason in run("fit", "rows.csv", "--outliers", "drop", *more, status=1).err


def test_each_target_is_judged_by_its_own_fit(run, rows):
    output = run("fit", "rows.csv", "--formula", "y + b ~ a", "--outliers", "drop").out
    assert f"of y: {(~rows.is_dirty).sum()} observations" in output
    assert "of b: 400 observations" in output


def test_a_topic_read_in_two_runs_keeps_the_rows_of_a_backtest(run, rows):
    require_engine("confluent_kafka")
    from mock_kafka import MockCluster

    model = DecayingOLS(50, ["a", "b"], outliers="drop", outlier_limit=6, drift=ResidualDrift(500))
    (backtest := Grouped(model, "key")).learn_path(rows, rows.y)
    options = ["--target", "y", "--features", "a,b", "--by", "key", "--half-life", 50, "--to-end"]
    options += ["--outliers", "drop", "--outlier-limit", 6, "--drift", 500, "--checkpoint", "live.ols"]
    with MockCluster() as kafka:
        for part in (rows[:30], rows[30:]):
            kafka.send(part.to_dict("records"), partition=0)
            run("kafka", "readings", "--brokers", kafka.address, "--set", "fetch.wait.max.ms=20", *options)
    ours = load("live.ols").results("pandas")
    pd.testing.assert_frame_equal(ours, backtest.results("pandas"), rtol=1e-12)
    assert ours.n_outliers.sum() == rows.is_dirty.sum()
