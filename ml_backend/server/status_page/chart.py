"""Learning curves in the coordinates of the status page's SVG chart."""

from dataclasses import dataclass

from ml_backend.projects.schemas import GateResult, TrainingRun

# The plot area within the viewBox in page.html.
PLOT_LEFT, PLOT_TOP, PLOT_WIDTH, PLOT_HEIGHT = 45, 12, 390, 120
_SCORE_PADDING = 0.01
_TITLES = {"model": "IoU from four clicks on the hold-out", "detector": "Fraction of clicks saved by the detector"}


@dataclass(frozen=True)
class ChartPoint:
    x: float
    active_y: float
    candidate_y: float
    task_count: int
    gate_result: GateResult


@dataclass(frozen=True)
class LearningCurve:
    title: str
    points: list[ChartPoint]
    min_score: float
    max_score: float


def build_learning_curves(runs: list[TrainingRun]) -> list[LearningCurve]:
    """Return one curve for each component that has gate scores. Runs are evenly spaced along the x axis."""
    curves = []
    for component, title in _TITLES.items():
        rows = [
            (run.task_count, result.active_score, result.candidate_score, result)
            for run in runs
            for result in run.gate_results
            if result.component == component and result.active_score is not None and result.candidate_score is not None
        ]
        if not rows:
            continue
        scores = [score for _, active_score, candidate_score, _ in rows for score in (active_score, candidate_score)]
        min_score, max_score = min(scores) - _SCORE_PADDING, max(scores) + _SCORE_PADDING
        points = [
            ChartPoint(
                x=PLOT_LEFT + PLOT_WIDTH * (index + 0.5) / len(rows),
                active_y=PLOT_TOP + PLOT_HEIGHT * (max_score - active_score) / (max_score - min_score),
                candidate_y=PLOT_TOP + PLOT_HEIGHT * (max_score - candidate_score) / (max_score - min_score),
                task_count=task_count,
                gate_result=result,
            )
            for index, (task_count, active_score, candidate_score, result) in enumerate(rows)
        ]
        curves.append(LearningCurve(title, points, min_score, max_score))
    return curves
