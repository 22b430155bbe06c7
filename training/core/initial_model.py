"""Resolves the options of `fourclick train` that select the architecture and the initial weights."""

from pathlib import Path

from ml_backend.errors import InputError
from ml_backend.modeling.baselines.config import BaselineConfig, create_baseline_config
from ml_backend.modeling.checkpoint import DEFAULT_MODEL_DIRECTORY, load_checkpoint


def select_initial_model(
    model_directory: Path | None = None,
    base_model_directory: Path | None = None,
    *,
    from_sam: bool = False,
    arch: str | None = None,
    inputs: str | None = None,
    clicks: int | None = None,
    policy: str | None = None,
    coco_checkpoint_path: Path | None = None,
) -> tuple[Path | None, BaselineConfig | None]:
    """Return `TrainingConfig.initial_model_directory` and `TrainingConfig.baseline_config`.

    `base_model_directory` replaces the default model when no option selects other weights.

    Raises:
        InputError: The options contradict each other.
    """
    if model_directory and from_sam:
        raise InputError("--from-sam and --model both set the initial weights. Pass only one.")
    metadata = load_checkpoint(model_directory or DEFAULT_MODEL_DIRECTORY).metadata
    changes_architecture = arch not in (None, metadata.arch)
    has_baseline_options = bool(inputs or clicks or policy or coco_checkpoint_path)
    if model_directory:
        if changes_architecture or has_baseline_options:
            raise InputError(
                f"--model keeps its architecture ({metadata.arch}). Omit --arch, --inputs, --clicks, --policy and "
                "--checkpoint."
            )
        return model_directory, metadata.baseline_config
    if changes_architecture:
        baseline_config = create_baseline_config(str(arch), inputs, clicks, policy, bool(coco_checkpoint_path))
        if from_sam:
            raise InputError(f"--from-sam needs the default architecture, got --arch {arch}.")
        return None, baseline_config
    if has_baseline_options:
        raise InputError("--inputs, --clicks, --policy and --checkpoint need a baseline model in --arch.")
    return (None if from_sam else base_model_directory or DEFAULT_MODEL_DIRECTORY), None
