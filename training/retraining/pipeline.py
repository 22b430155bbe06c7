"""One run of automatic retraining: export a project, train a segmenter, and promote it if it passes."""

import logging
import shutil
import time
from dataclasses import replace
from pathlib import Path

from ml_backend.errors import InputError, WeightsError
from ml_backend.inference.pipeline import load_pipeline
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import fetch_project
from ml_backend.label_studio.schemas import ProjectInfo
from ml_backend.modeling.checkpoint import ModelBundle, copy_component, load_model
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.schemas import GateResult, TrainingRun
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings
from ml_backend.utils.progress import ProgressCallback
from training.continuous.update import update_detector
from training.core.config import TrainingConfig
from training.core.run import train_model
from training.core.trainer import RESUME_FORMAT_VERSION
from training.datasets import read_dataset
from training.datasets.project_export import ExportSummary, export_project
from training.datasets.splits import ensure_holdout, select_test_images
from training.datasets.structures import ImageRecord, compute_dataset_fingerprint
from training.retraining.segmenter_gate import check_holdout_size, evaluate_segmenter_gate

log = logging.getLogger(__name__)


def export_to_store(
    settings: Settings, project: ProjectStore, report_progress: ProgressCallback
) -> tuple[ProjectInfo, ExportSummary]:
    project_info = fetch_project(LabelStudioClient(settings), project.id)
    project.update_identity(project_info.title or "", project_info.created_at)
    return project_info, export_project(settings, project_info, project.export_directory, None, report_progress)


def retrain_project(
    settings: Settings,
    project: ProjectStore,
    config: TrainingConfig,
    report_progress: ProgressCallback,
    start_directory: Path | None = None,
) -> TrainingRun | None:
    """Bring the detector up to date, and then call `retrain_segmenter`. The server runs these as separate jobs."""
    _reject_baseline_model(project, config)
    try:
        while True:
            update = update_detector(settings, project, config.initial_model_directory, report_progress)
            if not update.sync_result.remaining_count:
                break
        log.info("Detector update: %s", update.message)
    except WeightsError as error:
        log.warning("The detector was not updated. %s", error)
    return retrain_segmenter(settings, project, config, report_progress, start_directory)


def retrain_segmenter(
    settings: Settings,
    project: ProjectStore,
    config: TrainingConfig,
    report_progress: ProgressCallback,
    start_directory: Path | None = None,
) -> TrainingRun | None:
    """Record and return a run, or return None if the annotations, options and active segmenter are unchanged.

    `config.initial_model_directory` is the base model. Training starts from the model in `start_directory`, or else
    from the project's active version. The gate always compares with the active version.
    """
    _reject_baseline_model(project, config)
    with project.get_lock("train"):
        _, export_summary = export_to_store(settings, project, report_progress)
        if not export_summary.instance_count:
            notes = "".join(f" {count} {note}." for note, count in export_summary.notes.items())
            gate_result = GateResult(component="model", reason=f"No finished task has a usable polygon or mask.{notes}")
            run = TrainingRun(task_count=export_summary.task_count, gate_results=[gate_result])
            project.add_run(run)
            return run
        report_progress("Reading the dataset", 0)
        image_records = ensure_holdout(read_dataset(project.export_directory).images)
        return retrain_on_images(
            settings, project, image_records, config, report_progress, export_summary.task_count, start_directory
        )


def retrain_on_images(
    settings: Settings,
    project: ProjectStore,
    image_records: list[ImageRecord],
    config: TrainingConfig,
    report_progress: ProgressCallback,
    task_count: int,
    start_directory: Path | None = None,
) -> TrainingRun | None:
    """Like `retrain_segmenter`, on exported images whose test split is the hold-out. The caller holds the lock."""
    project_record = project.read_record()
    base_model_directory = config.initial_model_directory
    initial_model = load_active_model(project, base_model_directory)
    dataset_fingerprint = compute_dataset_fingerprint(image_records)
    input_key = f"{dataset_fingerprint}-{config.seed}-{config.max_steps}-{config.time_limit_minutes}"
    if config.copy_paste:
        input_key += "-paste"
    if start_directory:
        input_key += f"-from-{_get_segmenter_version(load_model(start_directory))}"
    input_fingerprint = f"{input_key}-{_get_segmenter_version(initial_model)}"
    if project_record.runs and project_record.runs[-1].input_fingerprint == input_fingerprint:
        with project.edit_record() as project_record:
            project_record.consumed_task_count = task_count
        return None

    work_directory = project.directory / "work" / f"{input_fingerprint}-{RESUME_FORMAT_VERSION}"
    for stale_directory in set(project.directory.glob("work/*/")) - {work_directory}:
        shutil.rmtree(stale_directory)
    active_directory, staging_directory = work_directory / "active", work_directory / "staged"
    try:
        # Detector updates can prune the active version's directory during the run.
        copy_component(initial_model.directory, active_directory, "model")
        cache_gb = min(config.cache_gb, shutil.disk_usage(work_directory).free / 1e9 / 2)
        config = replace(config, initial_model_directory=start_directory or active_directory, cache_gb=cache_gb)
        candidate, gate_result = _train_and_evaluate(
            settings, image_records, active_directory, work_directory / "candidate", config, report_progress
        )
        run = TrainingRun(task_count=task_count, input_fingerprint=input_fingerprint, gate_results=[gate_result])
        with project.get_lock("detector"):  # No update can replace the detector that the new version gets.
            history, active_model = project.read_record().history, load_active_model(project, base_model_directory)
            if _get_segmenter_version(active_model) != _get_segmenter_version(initial_model):
                history = project_record.history  # `add_run` then rejects the candidate.
            # The segmenters are equal if no validation was better than that of the initial weights.
            if candidate and _get_segmenter_version(candidate) != _get_segmenter_version(initial_model):
                # A rejected candidate is stored too, so that it can be promoted manually.
                run.version = _stage_version(candidate, active_model, staging_directory)
                if run.was_promoted:
                    run.input_fingerprint = f"{input_key}-{_get_segmenter_version(candidate)}"
            project.add_run(run, staging_directory, history)
    except Exception:  # a failed run frees its disk space, whereas an interrupted run is kept and resumes
        shutil.rmtree(work_directory, ignore_errors=True)
        raise
    shutil.rmtree(work_directory)
    return run


def _reject_baseline_model(project: ProjectStore, config: TrainingConfig) -> None:
    active_metadata = load_active_model(project, config.initial_model_directory).segmenter.metadata
    if baseline_config := config.baseline_config or active_metadata.baseline_config:
        raise InputError(
            f"Automatic retraining needs the default architecture. Train {baseline_config.arch} with "
            f"`fourclick train --project {project.id} --arch {baseline_config.arch} --out DIR`."
        )


def _get_segmenter_version(model: ModelBundle) -> str:
    return replace(model, detector=None).version


def _train_and_evaluate(
    settings: Settings,
    image_records: list[ImageRecord],
    active_directory: Path,
    candidate_directory: Path,
    config: TrainingConfig,
    report_progress: ProgressCallback,
) -> tuple[ModelBundle | None, GateResult]:
    """Return the candidate and its gate result. With too little data to pass the gate, nothing is trained."""
    holdout_images = select_test_images(image_records)
    if rejection := check_holdout_size(holdout_images):
        return None, rejection
    skipped = train_model(
        image_records, candidate_directory, config, False, time.monotonic(), report_progress, retraining=True
    )
    if error := skipped.get("model"):
        reason = f"Too few tasks to train on. Only polygons that a person drew or corrected count. {error}"
        return None, GateResult(component="model", reason=reason)
    report_progress("Loading the candidate", 0)
    candidate, active = load_model(candidate_directory), load_pipeline(settings, active_directory)
    return candidate, evaluate_segmenter_gate(active, active.with_model(candidate), holdout_images, report_progress)


def _stage_version(candidate: ModelBundle, active_model: ModelBundle, staging_directory: Path) -> str:
    """Write the candidate's segmenter with the active detector, and return the name of that version."""
    shutil.rmtree(staging_directory, ignore_errors=True)
    copy_component(candidate.directory, staging_directory, "model")
    copy_component(active_model.directory, staging_directory, "detector")
    return load_model(staging_directory).version
