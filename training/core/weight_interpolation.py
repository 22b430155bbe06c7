"""Linear interpolation between the initial and the fine-tuned weights of the segmenter.

Corrected instances are the active model's failures, and fitting only those degrades the instances that were already
right. The degradation is quadratic in the weight change and the gain is linear, so a partial update is safer. The gate
cannot replace this step, because it has no ground truth for accepted instances either.
"""

from pathlib import Path

from ml_backend.modeling.checkpoint import load_checkpoint, save_checkpoint
from training.datasets.splits import exclude_test_images
from training.datasets.structures import ImageRecord

_FULL_UPDATE_FRACTION = 0.9


def compute_interpolation_weight(image_records: list[ImageRecord]) -> float:
    """Return the square root of the fraction of human-edited instances, or 1 if that fraction is 0 or at least 0.9."""
    is_edited = [
        not instance.accepted for record in exclude_test_images(image_records) for instance in record.instances
    ]
    edited_fraction = sum(is_edited) / max(len(is_edited), 1)
    return edited_fraction**0.5 if 0 < edited_fraction < _FULL_UPDATE_FRACTION else 1.0


def interpolate_weights(
    initial_directory: Path, trained_directory: Path, weight: float, output_directory: Path
) -> None:
    """Save the segmenter `initial + weight * (trained - initial)` to `output_directory`."""
    initial, trained = load_checkpoint(initial_directory), load_checkpoint(trained_directory)
    state_dict = {
        name: array + weight * (trained.state_dict[name] - array) for name, array in initial.state_dict.items()
    }
    save_checkpoint(output_directory, state_dict, trained.metadata.training | {"step": round(weight, 3)})
