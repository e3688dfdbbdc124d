import json

import pytest

ROWS = """day,x,y
2024-01-31,9,9
2024-02-29,7,7
2024-03-01,0,1
2024-03-02,inf,2
,1,2
2024-03-30,1,3
2024-03-31,2,5
"""


def test_invalid_rows_and_a_window_in_months(run, tmp_path):
    (path := tmp_path / "rows.csv").write_text(ROWS)
    options = path, "--target", "y", "--window", "1mo", "--time", "day"
    run("fit", *options, status=1)
    printed = json.loads(run("fit", *options, "--invalid", "drop", "--json").out)
    assert (printed["nobs"], printed["n_invalid"]) == (3, 2)
    assert printed["params"] == pytest.approx({"Intercept": 1, "x": 2})
    output = run("path", *options, "--invalid", "drop")
    assert len(output.out.splitlines()) == 8
    assert "rows dropped: 2 (invalid " in output.err
