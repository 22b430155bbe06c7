"""Model directories: `model.safetensors` with its metadata `model.json`, and optionally the same for `detector`."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field, ValidationError

from ml_backend.errors import WeightsError
from ml_backend.modeling.baselines.config import ARCHITECTURES, DEFAULT_ARCH, BaselineConfig
from ml_backend.modeling.migration import migrate_tensor_names
from ml_backend.modeling.pretrained import SAM_TINY
from ml_backend.utils.files import write_atomic
from ml_backend.utils.serialization import alias_fields

FORMAT_VERSION = 2
DEFAULT_MODEL_DIRECTORY = Path(__file__).parent / "weights"
VERSION_PATTERN = re.compile(r"fourclick-[0-9a-f]{8}(-[0-9a-f]{8})?")
_MAX_FLOAT32_ELEMENTS = 4096  # Larger tensors are stored as float16.
Component = Literal["model", "detector"]


class BaseDetectorConfig(BaseModel):
    model_config = alias_fields(tile_size="tile")

    classes: list[str] = Field(min_length=1)
    tile_size: int = Field(ge=32)
    """The side length of the smallest tiles, in image pixels."""
    threshold: float
    """The default minimum instance score."""


class DetectorConfig(BaseDetectorConfig):
    kind: Literal["dense", "few_shot"] = "dense"
    class_thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    """Replaces `threshold` for these requested classes, whichever detector finds them."""
    withheld_classes: list[str] = []
    """Requested classes that are not pre-annotated."""
    image_count: int = 0
    object_counts: dict[str, int] = {}
    """With `image_count`, the amount of training data of a few-shot detector, which determines its calibration."""
    dense_head: BaseDetectorConfig | None = None
    """The configuration of a dense detector that a few-shot detector retains as a source of proposals."""


class CheckpointMetadata(BaseModel):
    model_config = alias_fields(baseline_config="design", detector_config="detects")

    format: int
    arch: str = DEFAULT_ARCH
    baseline_config: BaselineConfig | None = None
    encoder: str | None = f"{SAM_TINY.repository}@{SAM_TINY.revision}"
    sha256: str = ""
    """The hash of the weights file as stored, so a migration on load does not change the version name."""
    detector_config: DetectorConfig | None = None
    training: dict[str, Any] = {}


@dataclass(frozen=True)
class Checkpoint:
    state_dict: dict[str, np.ndarray]
    """float32 arrays under the names of FORMAT_VERSION, whatever `metadata.format` is."""
    metadata: CheckpointMetadata


@dataclass(frozen=True)
class ModelBundle:
    directory: Path
    segmenter: Checkpoint
    detector: Checkpoint | None

    @property
    def version(self) -> str:
        hashes = [checkpoint.metadata.sha256[:8] for checkpoint in (self.segmenter, self.detector) if checkpoint]
        return "-".join(["fourclick", *hashes])


def get_checkpoint_paths(directory: Path, component: Component) -> tuple[Path, Path]:
    """Return the paths of the weights and of the metadata, in the order in which they are written."""
    return directory / f"{component}.safetensors", directory / f"{component}.json"


def has_component(directory: Path, component: Component) -> bool:
    _, metadata_path = get_checkpoint_paths(directory, component)
    return metadata_path.exists()


def load_model(directory: Path) -> ModelBundle:
    # One of the two detector files without the other is an error, which `load_checkpoint` reports.
    has_detector = any(path.exists() for path in get_checkpoint_paths(directory, "detector"))
    segmenter = load_checkpoint(directory)
    return ModelBundle(directory, segmenter, load_checkpoint(directory, "detector") if has_detector else None)


def load_checkpoint(directory: Path, component: Component = "model") -> Checkpoint:
    """Load and verify one component. Format 1 is migrated in memory; the files are not modified.

    Raises:
        WeightsError: A file is missing, corrupt, or in an unsupported format.
    """
    weights_path, metadata_path = get_checkpoint_paths(directory, component)
    try:
        metadata = CheckpointMetadata.model_validate_json(metadata_path.read_bytes())
        content = weights_path.read_bytes()
    except OSError as error:
        raise WeightsError(
            f"{error.filename} cannot be read: {error.strerror}. Expected {directory} to be a model directory."
        ) from error
    except ValidationError as error:
        raise WeightsError(f"{metadata_path} is corrupt: it is not valid checkpoint metadata.") from error
    _validate_metadata(metadata, metadata_path, component)
    if hashlib.sha256(content).hexdigest() != metadata.sha256:
        raise WeightsError(f"{weights_path} is corrupt: its hash does not match `sha256` in {metadata_path.name}.")

    state_dict = _deserialize_weights(content)
    if metadata.format == 1:
        state_dict = migrate_tensor_names(state_dict, "detector" if metadata.detector_config else metadata.arch)
    return Checkpoint(state_dict, metadata)


def _validate_metadata(metadata: CheckpointMetadata, path: Path, component: Component) -> None:
    if not 1 <= metadata.format <= FORMAT_VERSION or metadata.arch not in (DEFAULT_ARCH, *ARCHITECTURES):
        raise WeightsError(
            f"{path.parent} contains a model from a newer fourclick (format {metadata.format}, "
            f"arch {metadata.arch!r}). Upgrade fourclick to use it."
        )
    config = metadata.baseline_config
    if metadata.arch != (config.arch if config else DEFAULT_ARCH) or (config and not config.is_supported):
        raise WeightsError(f"{path} is corrupt: `design` does not describe a model of arch {metadata.arch!r}.")
    if (metadata.detector_config is not None) != (component == "detector"):
        raise WeightsError(f"{path} is corrupt: `detects` is required in detector.json and not allowed in model.json.")


def create_checkpoint(
    state_dict: dict[str, np.ndarray],
    training_metadata: dict[str, Any],
    detector_config: DetectorConfig | None = None,
    baseline_config: BaselineConfig | None = None,
) -> Checkpoint:
    """Return the checkpoint as it would be loaded from disk: rounded to the stored precision, and with its hash."""
    content = _serialize_weights(state_dict, detector_config)
    metadata = CheckpointMetadata(
        format=FORMAT_VERSION,
        sha256=hashlib.sha256(content).hexdigest(),
        detector_config=detector_config,
        training=training_metadata,
    )
    if baseline_config:
        metadata.arch = baseline_config.arch
        metadata.baseline_config = baseline_config
        metadata.encoder = None
    return Checkpoint(_deserialize_weights(content), metadata)


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write the detector component if `checkpoint` has a `detector_config`, and the model component otherwise."""
    detector_config = checkpoint.metadata.detector_config
    content = _serialize_weights(checkpoint.state_dict, detector_config)
    metadata = checkpoint.metadata.model_copy(
        update={"format": FORMAT_VERSION, "sha256": hashlib.sha256(content).hexdigest()}
    )
    directory.mkdir(parents=True, exist_ok=True)
    weights_path, metadata_path = get_checkpoint_paths(directory, "detector" if detector_config else "model")
    write_atomic(weights_path, content)
    write_atomic(metadata_path, metadata.model_dump_json(indent=1, exclude_none=True).encode() + b"\n")


def save_checkpoint(
    directory: Path,
    state_dict: dict[str, np.ndarray],
    training_metadata: dict[str, Any],
    detector_config: DetectorConfig | None = None,
    baseline_config: BaselineConfig | None = None,
) -> None:
    write_checkpoint(directory, create_checkpoint(state_dict, training_metadata, detector_config, baseline_config))


def _serialize_weights(state_dict: dict[str, np.ndarray], detector_config: DetectorConfig | None) -> bytes:
    """A detector's configuration goes into the header, so that other thresholds yield another hash and version."""
    arrays = {
        name: array.astype(np.float16) if array.size > _MAX_FLOAT32_ELEMENTS else array
        for name, array in state_dict.items()
    }
    return safetensors.numpy.save(arrays, {"detects": detector_config.model_dump_json()} if detector_config else None)


def _deserialize_weights(content: bytes) -> dict[str, np.ndarray]:
    return {name: array.astype(np.float32) for name, array in safetensors.numpy.load(content).items()}


def copy_component(source_directory: Path, target_directory: Path, component: Component) -> None:
    """Copy a component byte for byte, if `source_directory` has it."""
    if has_component(source_directory, component):
        target_directory.mkdir(parents=True, exist_ok=True)
        for path in get_checkpoint_paths(source_directory, component):
            write_atomic(target_directory / path.name, path.read_bytes())
