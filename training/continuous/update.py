"""One detector update: score the new tasks with the active detector, refit it, and activate the result."""

import hashlib
import logging
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ml_backend.errors import InputError, WeightsError
from ml_backend.inference.pipeline import load_pipeline
from ml_backend.label_studio.client.session import LabelStudioClient
from ml_backend.label_studio.client.tasks import FINISHED_FILTER, TaskQuery, fetch_project
from ml_backend.label_studio.labeling_config import ImageTag, parse_labeling_config
from ml_backend.modeling.checkpoint import Checkpoint, DetectorConfig, copy_component, load_model, write_checkpoint
from ml_backend.preannotation.detector_router import DetectorRouter, assign_classes
from ml_backend.preannotation.few_shot.features import get_feature_extractor
from ml_backend.preannotation.few_shot.fitting import fit_detector
from ml_backend.preannotation.few_shot.labels import LabeledImage
from ml_backend.preannotation.few_shot.storage import is_few_shot, with_class_settings
from ml_backend.preannotation.instances import predict_instances
from ml_backend.projects.gate_state import CANDIDATE_THRESHOLDS, GateState, read_gate_state, write_gate_state
from ml_backend.projects.model_registry import load_active_model
from ml_backend.projects.schemas import DetectorUpdate
from ml_backend.projects.store import ProjectStore
from ml_backend.settings import Settings
from ml_backend.utils.progress import ProgressCallback
from training.continuous.examples import read_examples, write_examples
from training.continuous.gate import add_scored_image, select_class_settings
from training.continuous.sync import ExampleSynchronizer, SyncResult

log = logging.getLogger(__name__)
_LABELS_HASH_KEY = "project_labels"
"""In a detector's training metadata, identifies the examples that an update fitted it to."""


@dataclass
class UpdateResult:
    message: str
    version: str | None = None
    """The new active version, if there is one."""
    sync_result: SyncResult = field(default_factory=SyncResult)
    router: DetectorRouter | None = None
    """Serves `version` with the networks that the update has loaded."""


def update_detector(
    settings: Settings, project: ProjectStore, base_model_directory: Path | None, report_progress: ProgressCallback
) -> UpdateResult:
    """Learn from one batch of changed tasks. Call it again while `sync_result.remaining_count` is not 0.

    Raises:
        WeightsError: DINOv2 is neither cached nor downloadable.
        BusyError: The active version changed during the update.
    """
    with project.get_lock("detector"):
        project_info = fetch_project(client := LabelStudioClient(settings), project.id)
        project.update_identity(project_info.title or "", project_info.created_at)
        image_tags = {
            name: tag for name, tag in parse_labeling_config(project_info.label_config).items() if tag.has_output
        }
        if not image_tags:
            return UpdateResult("The labeling config has no polygons or brush masks.")
        work_directory = project.detector_directory / "work"
        shutil.rmtree(work_directory, ignore_errors=True)
        work_directory.mkdir(parents=True)
        try:
            updater = _DetectorUpdater(settings, project, base_model_directory, work_directory, report_progress)
            return updater.run(TaskQuery(client, project.id), image_tags)
        finally:
            shutil.rmtree(work_directory, ignore_errors=True)


class _DetectorUpdater:
    def __init__(
        self,
        settings: Settings,
        project: ProjectStore,
        base_model_directory: Path | None,
        work_directory: Path,
        report_progress: ProgressCallback,
    ) -> None:
        self._settings = settings
        self._project = project
        self._work_directory = work_directory
        self._report_progress = report_progress
        self._record = project.read_record()
        self._active_model = load_active_model(project, base_model_directory)
        detector = self._active_model.detector
        self._active_detector = detector if is_few_shot(detector) else None
        self._active_labels_hash = detector.metadata.training.get(_LABELS_HASH_KEY) if detector else None

    @cached_property
    def _router(self) -> DetectorRouter:
        """Loaded on first use, so that an update without changes loads no network."""
        return DetectorRouter(load_pipeline(self._settings, self._active_model.directory))

    def run(self, task_query: TaskQuery, image_tags: dict[str, ImageTag]) -> UpdateResult:
        if self._record.is_detector_pinned:
            return UpdateResult(f"Updates are paused until `fourclick models resume --project {self._project.id}`.")
        if self._active_model.segmenter.metadata.baseline_config:
            return UpdateResult("A detector needs a segmenter of the default architecture.")

        self._report_progress("Reading finished tasks", 0)
        examples, gate_state = read_examples(self._project), read_gate_state(self._project)
        synchronizer = ExampleSynchronizer(self._settings, task_query, image_tags, examples, self._work_directory)
        sync_result = synchronizer.sync_tasks()
        self._score_images(gate_state, sync_result.unseen_images)
        # In this order, an interruption can lose an image's score but never counts it twice.
        write_examples(self._project, examples)
        write_gate_state(self._project, gate_state)

        try:
            detector = self._get_or_fit_detector(synchronizer.list_labeled_images())
        except InputError as error:
            return UpdateResult(str(error), sync_result=sync_result)
        class_settings = select_class_settings(
            gate_state, _get_config(detector).threshold, self._record.options.threshold
        )
        detector = with_class_settings(detector, *class_settings)
        if replace(self._active_model, detector=detector).version == self._active_model.version:
            return UpdateResult("The detector is up to date.", sync_result=sync_result)

        staging_directory = self._work_directory / "staged"
        copy_component(self._active_model.directory, staging_directory, "model")
        write_checkpoint(staging_directory, detector)
        version = load_model(staging_directory).version
        self._project.add_detector_update(
            DetectorUpdate(version=version, task_count=task_query.count_tasks(FINISHED_FILTER)),
            staging_directory,
            self._record.active_version,
            replaces_active=self._active_labels_hash is not None or self._record.is_update_active,
        )
        router = self._router.with_model(self._project.load_version(version))
        return UpdateResult(f"{version} is now active.", version, sync_result, router)

    def _score_images(self, gate_state: GateState, images: list[tuple[LabeledImage, ImageTag]]) -> None:
        """Add the active detector's results to `gate_state`. Withheld classes are scored too, so they can recover."""
        images = [(image, image_tag) for image, image_tag in images if image.is_exhaustive]
        if not images or self._active_detector is None:
            return
        config, fixed_threshold = _get_config(self._active_detector), self._record.options.threshold
        model = replace(self._active_model, detector=with_class_settings(self._active_detector, {}))
        router = self._router.with_model(model)
        for index, (image, image_tag) in enumerate(images):
            self._report_progress("Scoring the active detector", index / len(images))
            classes = image_tag.class_aliases
            try:
                prediction = predict_instances(
                    router, image.load_image(), classes, CANDIDATE_THRESHOLDS[0], self._settings.polygon_options
                )
            except WeightsError as error:
                log.warning("The new tasks were not scored. %s", error)
                return
            class_thresholds = {
                label: config.class_thresholds.get(label, config.threshold)
                if fixed_threshold is None
                else fixed_threshold
                for label in assign_classes(model, classes).supported_classes
                if label not in prediction.skipped_classes
            }
            add_scored_image(gate_state, prediction.instances, image.objects, class_thresholds)

    def _get_or_fit_detector(self, images: list[LabeledImage]) -> Checkpoint:
        """Return the active detector if a fit to `images` would not improve on it, and otherwise a new one.

        Raises:
            InputError: `images` have no object that can be learned.
        """
        labels_hash = hashlib.sha256("".join(image.compute_digest() for image in images).encode()).hexdigest()
        if detector := self._active_detector:
            # A detector from `fourclick train DATASET` is kept until the project has as many images as it had.
            is_external = self._active_labels_hash is None
            if labels_hash == self._active_labels_hash or (
                is_external and _get_config(detector).image_count > len(images)
            ):
                return detector
        if not any(image.objects for image in images):
            if self._record.options.learns_continuously:  # Download and convert the networks before the first submit.
                self._report_progress("Preparing the detector's networks", 0)
                get_feature_extractor(self._router.pipeline)
            raise InputError("No reviewed task has an object yet.")
        sample_directory = self._project.detector_directory / "samples"
        detector = fit_detector(self._router.pipeline, images, sample_directory, report_progress=self._report_progress)
        detector.metadata.training[_LABELS_HASH_KEY] = labels_hash
        return detector


def _get_config(detector: Checkpoint) -> DetectorConfig:
    assert detector.metadata.detector_config
    return detector.metadata.detector_config
