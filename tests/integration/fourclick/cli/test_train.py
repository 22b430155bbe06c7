import json

import pytest
import typer
from typer.testing import CliRunner

from fourclick.cli import app
from ml_backend.inference import pipeline as pipeline_module


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("", "either DATASET or --project"),
        ("data --project 1 --out model", "either DATASET or --project"),
        ("data", "need --out"),
        ("--project 1 --from-sam", "need --out"),
        ("--project 1 --relabel 1", "need --out"),
        ("data --out model --relabel 1 --minutes 1", "cannot be combined with --minutes"),
    ],
)
def test_train_rejects_conflicting_arguments(arguments, expected_message):
    result = CliRunner().invoke(app, ["train", *arguments.split()])
    assert result.exit_code == 2
    assert expected_message in result.output


def test_train_assigns_every_option_to_help_group():
    parameters = typer.main.get_command(app).commands["train"].params
    assert [parameter.name for parameter in parameters if not parameter.rich_help_panel] == ["dataset"]


def test_evaluate_reports_every_metric(pipeline, notched_disc_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_module, "load_pipeline", lambda *_: pipeline)
    report_path = tmp_path / "report.html"
    arguments = ["evaluate", str(notched_disc_dataset), "--json", "--limit", "2", "--report", str(report_path)]
    summary = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert 0.6 < summary["iou"] < summary["dice"] < 1
    assert summary["boundary_iou"] < summary["iou"]
    assert 1 <= summary["noc85"] <= summary["noc90"] <= 20
    assert summary["speed_up"] > 1
    curves = summary["iou_after_corrections"]
    assert {(len(curve), curve[0]) for curve in curves.values()} == {(6, summary["iou"])}
    # A contour click cannot reveal the invisible notch, because it does not say which side is the object.
    for policy in ("click-deepest", "stroke"):
        assert curves[policy][-1] > summary["iou"] + 0.05
    page = report_path.read_text()
    assert page.count("<img") == 2
    assert page.count("<polyline") == 3
    assert "<b>" not in page


def test_evaluate_project_reports_classes_and_links_tasks(mock_label_studio, pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_module, "load_pipeline", lambda *_: pipeline)
    task_id = mock_label_studio.add_notched_disc_task(0, finished=True)
    report_path = tmp_path / "report.html"
    arguments = ["evaluate", "--project", "1", "--json", "--quick", "--report", str(report_path)]
    summary = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert summary["classes"] == {"Cat": {"objects": 1, "iou": summary["iou"], "boundary_iou": summary["boundary_iou"]}}
    assert f'<a href="{mock_label_studio.url}/projects/1/data?task={task_id}">' in report_path.read_text()
