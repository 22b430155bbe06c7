"""The detector job with real networks, against the mock Label Studio."""

import pytest
from PIL import Image

from fourclick.job_functions import run_job
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_model
from ml_backend.preannotation.few_shot import fitting
from ml_backend.projects.gate_state import read_gate_state
from ml_backend.projects.job_queue import JobQueue, JobRequest
from ml_backend.projects.schemas import ProjectOptions
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import read_settings
from tests.support import scattered_shapes
from tests.support.synthetic_image import encode_image
from training.continuous import update


@pytest.fixture
def project(mock_label_studio, pipeline, shared_pipeline_executor, monkeypatch):
    """A project with pre-annotation on and two tasks, the first of which has boxes around its discs."""
    monkeypatch.setattr(fitting, "_AUGMENTED_VIEW_BUDGET", 0)
    monkeypatch.setattr(update, "load_pipeline", lambda _, directory: pipeline.with_model(load_model(directory)))
    mock_label_studio.project["label_config"] = scattered_shapes.build_config(["disc"])
    for seed in range(2):
        image, _ = scattered_shapes.generate_scene(seed)
        mock_label_studio.files[f"{seed}.png"] = encode_image(Image.fromarray(image.pixels))
        mock_label_studio.add_task(f"/data/{seed}.png")
    mock_label_studio.add_result_set(1, "annotations", {"result": scattered_shapes.build_disc_boxes(0), "lead_time": 9})
    project = ProjectStore(read_settings().store_directory, 1)
    with project.edit_record() as record:
        record.options = ProjectOptions(preannotate=True)
    return project


def run_queued_job(project, job_type="detector", **request_fields):
    request = JobRequest(**request_fields)
    JobQueue(project, job_type).enqueue(request)
    return run_job(job_type, project.id, DEFAULT_MODEL_DIRECTORY, request.model_dump_json())


def test_detector_job_preannotates_scores_and_respects_rollback(mock_label_studio, project, make_client):
    result = run_queued_job(project)
    first_version = project.read_record().active_version
    (prediction,) = mock_label_studio.tasks[2]["predictions"]
    assert (result.outcome, result.task_counts) == ("succeeded", {"learned": 1, "pre-annotated": 1})
    assert prediction["model_version"] == first_version
    assert len(prediction["result"]) == 3
    assert prediction["score"] > 0.5

    # An annotation that is an unreviewed copy of the prediction changes nothing.
    mock_label_studio.add_result_set(2, "annotations", {"result": prediction["result"]})
    assert run_queued_job(project).outcome == "skipped"
    assert not read_gate_state(project).estimates

    # A reviewed one is scored with the first detector, and then learned. One of three predictions was deleted.
    mock_label_studio.add_result_set(2, "annotations", {"result": prediction["result"][:2], "lead_time": 9})
    assert run_queued_job(project).task_counts == {"learned": 1}
    assert read_gate_state(project).estimates["disc"].saved_fraction == pytest.approx((2 * 4 - 1) / (2 * 4))
    assert project.read_record().history == ["base", project.list_versions()[-1]]
    assert project.list_versions()[:-1] == [first_version]
    assert "<td>88%</td>" in make_client().get("/status").text

    project.roll_back()
    mock_label_studio.add_result_set(2, "annotations", {"result": [], "lead_time": 9})
    assert "paused" in run_queued_job(project).message
    assert project.read_record().active_version == "base"
