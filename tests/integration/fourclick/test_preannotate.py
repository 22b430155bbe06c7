from functools import partial

import pytest
from flask import request
from typer.testing import CliRunner

from fourclick.cli import app
from fourclick.preannotate import preannotate_project
from ml_backend.errors import InputError, UpstreamError
from ml_backend.label_studio.batch_preannotation import OutputOptions
from ml_backend.label_studio.client import tasks
from ml_backend.preannotation.executor import WorkerConfig
from ml_backend.settings import read_settings
from ml_backend.utils.progress import ignore_progress


@pytest.fixture
def run_preannotation(mock_label_studio, pipeline, shared_pipeline_executor):
    """Return a function that pre-annotates a project of four tasks, each with another model's box."""
    for _ in range(4):
        mock_label_studio.add_notched_disc_task(0, finished=False)
    settings = read_settings()
    worker_config = WorkerConfig.from_settings(settings, pipeline.model, None)
    return partial(preannotate_project, settings, 1, None, worker_config, False, None, ignore_progress)


def use_undetectable_classes(mock_label_studio):
    project = mock_label_studio.project
    project["label_config"] = project["label_config"].replace("Cat", "Disc").replace("Dog", "Ring")


def test_preannotate_project_fetches_each_task_once(mock_label_studio, run_preannotation):
    assert "4 tasks got a prediction" in run_preannotation()
    assert mock_label_studio.count_fourclick_predictions() == [1] * 4
    assert mock_label_studio.fetch_counts == dict.fromkeys(mock_label_studio.tasks, 1)


def test_preannotate_project_is_idempotent(mock_label_studio, run_preannotation):
    run_preannotation()
    assert "0 tasks got a prediction" in run_preannotation()
    assert mock_label_studio.count_fourclick_predictions() == [1] * 4


def test_preannotate_project_skips_tasks_changed_during_run(mock_label_studio, run_preannotation, pipeline):
    def change_tasks_on_first_download():
        if request.path == "/data/0.png" and 1 in mock_label_studio.tasks:
            del mock_label_studio.tasks[1]
            mock_label_studio.add_result_set(2, "annotations", {"result": []})
            mock_label_studio.tasks[3]["predictions"].append({"result": [], "model_version": pipeline.model.version})

    mock_label_studio.inject_fault = change_tasks_on_first_download
    use_undetectable_classes(mock_label_studio)
    assert "1 tasks got a prediction" in run_preannotation()
    assert mock_label_studio.count_fourclick_predictions() == [0, 1, 1]


def test_preannotate_project_resumes_after_label_studio_restart(mock_label_studio, run_preannotation, monkeypatch):
    def fail_after_first_batch():
        return ("<html>", 503) if sum(mock_label_studio.count_fourclick_predictions()) == 2 else None

    monkeypatch.setattr("fourclick.preannotate.OutputOptions", partial(OutputOptions, upload_batch_size=2))
    monkeypatch.setattr(tasks, "PAGE_SIZE", 3)
    mock_label_studio.inject_fault = fail_after_first_batch
    with pytest.raises(UpstreamError, match="restarting"):
        run_preannotation()
    mock_label_studio.inject_fault = lambda: None
    assert "and 2 already had one" in run_preannotation()
    assert mock_label_studio.count_fourclick_predictions() == [1] * 4


def test_preannotate_project_rejects_project_without_boxes_or_detector(mock_label_studio, run_preannotation):
    use_undetectable_classes(mock_label_studio)
    for task in mock_label_studio.tasks.values():
        task["predictions"].clear()
    with pytest.raises(InputError, match="No task has boxes"):
        run_preannotation()


@pytest.mark.parametrize(
    ("options", "expected_message"), [(["--classes", "Tumor"], "No detector knows 'Tumor'"), ([], "did not write it")]
)
def test_preannotate_directory_error_names_cause(notched_disc_dataset, options, expected_message):
    arguments = ["preannotate", str(notched_disc_dataset), "--out", str(notched_disc_dataset / "annotations.json")]
    with pytest.raises(InputError, match=expected_message):
        CliRunner().invoke(app, arguments + options, catch_exceptions=False)
