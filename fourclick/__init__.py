"""Interactive segmentation: four extreme clicks in, an editable polygon out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fourclick.api import FourclickError, Outline, Segmenter
    from fourclick.outlines import draw_overlay, to_coco, to_label_studio, to_supervision
    from fourclick.workflows import preannotate_images, read_dataset, train_model, write_dataset

__all__ = [
    "FourclickError",
    "Outline",
    "Segmenter",
    "draw_overlay",
    "preannotate_images",
    "read_dataset",
    "to_coco",
    "to_label_studio",
    "to_supervision",
    "train_model",
    "write_dataset",
]


def __getattr__(name: str) -> Any:
    # The modules are imported lazily: the CLI also imports this package, and `--help` must not load OpenCV.
    if name not in __all__:
        raise AttributeError(f"module 'fourclick' has no attribute {name!r}")
    modules = (importlib.import_module(f"fourclick.{module_name}") for module_name in ("api", "outlines", "workflows"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
