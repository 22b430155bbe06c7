"""The rows of the status page's detector table."""

from dataclasses import dataclass

from ml_backend.modeling.checkpoint import ModelBundle
from ml_backend.projects.gate_state import ClassEstimate, read_gate_state
from ml_backend.projects.store import ProjectStore


@dataclass(frozen=True)
class ClassStatus:
    name: str
    example_count: int
    threshold: float
    is_withheld: bool
    estimate: ClassEstimate


def list_class_statuses(project: ProjectStore, model: ModelBundle, fixed_threshold: float | None) -> list[ClassStatus]:
    """List the classes that the few-shot detector of `model` has learned or that the gate has scored."""
    config = model.detector.metadata.detector_config if model.detector else None
    if config is None or config.kind != "few_shot":
        return []
    estimates = read_gate_state(project).estimates
    return [
        ClassStatus(
            name,
            config.object_counts.get(name, 0),
            config.class_thresholds.get(name, config.threshold) if fixed_threshold is None else fixed_threshold,
            name in config.withheld_classes,
            estimates.get(name, ClassEstimate()),
        )
        for name in sorted({*config.classes, *estimates})
    ]
