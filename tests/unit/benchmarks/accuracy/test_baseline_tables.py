import pytest

from benchmarks.accuracy.baseline_tables import print_tables
from benchmarks.accuracy.baselines import BASELINE_CONFIGS

COLUMNS = [
    "extreme",
    "box",
    "manual",
    *(f"{key}-{threshold}" for key in ("clicks", "iou") for threshold in range(1, 5)),
]


def build_run(*ious):
    return {"image": [7, 7, 9]} | {column: list(ious) for column in COLUMNS}


@pytest.mark.parametrize(
    ("row_name", "expected_cells"),
    [
        pytest.param("dextr-rgb", ["60.0 (50.0 to 80.0)"], id="interval covers images"),
        pytest.param("pointrend-uncropped", ["30.0 (20.0 to 40.0)", "20.0, 40.0", "45.2"], id="interval covers runs"),
        pytest.param("dextr-extreme minus dextr-rgb", ["+10.0 (+10.0 to +10.0)"], id="difference is paired"),
    ],
)
def test_print_tables_bootstrap_intervals(capsys, row_name, expected_cells):
    scores = {name: [build_run(0.5, 0.5, 0.8)] * 2 for name in BASELINE_CONFIGS}
    scores["default"] = [build_run(0.9, 0.9, 0.9)]
    scores["dextr-extreme"] = [build_run(0.6, 0.6, 0.9)] * 2
    scores["pointrend-uncropped"] = [build_run(0.2, 0.2, 0.2), build_run(0.4, 0.4, 0.4)]
    print_tables(scores)
    lines = ([cell.strip() for cell in line.strip("|").split("|")] for line in capsys.readouterr().out.splitlines())
    rows = {name: cells for name, *cells in lines}
    assert rows[row_name][: len(expected_cells)] == expected_cells
