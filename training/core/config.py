"""Options of a training run."""

from dataclasses import dataclass
from pathlib import Path

from ml_backend.modeling.baselines.config import BaselineConfig

BATCH_SIZE = 8


@dataclass(frozen=True)
class TrainingConfig:
    initial_model_directory: Path | None
    """The model to fine-tune, or None to initialize from pretrained weights."""
    time_limit_minutes: float | None = None
    max_steps: int | None = None
    seed: int = 0
    copy_paste: bool = False
    cache_gb: float = 6.0
    """Disk space for the feature caches of all processes."""
    device: str = "auto"
    relabel_image_count: int = 0
    """The number of images whose annotations a teacher refines for the segmenter."""
    teacher_name: str = "large"
    """A key of `relabel.TEACHERS`."""
    min_steps: int = 1
    """The time limit does not end a run before this many steps."""
    detector_box_prompts: bool = False
    """Whether the segmenter also trains on the imprecise boxes and shared crops that pre-annotation produces."""
    baseline_config: BaselineConfig | None = None
    """The baseline architecture to train, or None for the default architecture."""
    coco_checkpoint_path: Path | None = None
    """A detectron2 checkpoint that initializes PointRend."""
