"""The baseline models' tables, with 95% bootstrap intervals over images and runs."""

from itertools import product

import numpy as np

from benchmarks.support.tables import print_table

Scores = dict[str, list[float]]
"""Column name -> one value for each object."""
_BOOTSTRAP_SAMPLES = 2000


def print_tables(scores: dict[str, list[Scores]]) -> None:
    """`scores` has one or more runs for each model. Runs at the same index have the same seed."""
    (default,) = scores["default"]
    image_indices = np.unique(default["image"], return_inverse=True)[1]
    count, rng = image_indices.max() + 1, np.random.default_rng(0)
    weights = _sample_bootstrap_counts(count, rng)[:, image_indices]
    run_weights = {
        runs: _sample_bootstrap_counts(runs, rng) for runs in sorted({len(runs) for runs in scores.values()})
    }
    print(f"{len(image_indices)} objects in {count} images\n")

    def format_mean(values: np.ndarray, scale: float = 100, number_format: str = ".1f") -> str:
        means = (weights @ values.T * run_weights[len(values)]).mean(1) / weights.sum(1)
        low, high = scale * np.percentile(means, (2.5, 97.5))
        return f"{scale * values.mean():{number_format}} ({low:{number_format}} to {high:{number_format}})"

    def get_column(name: str, key: str = "random") -> np.ndarray:
        """Return an array of shape (runs, objects)."""
        return np.array([run.get(key, run["extreme"]) for run in scores[name]])

    def build_row(name: str) -> list[str]:
        ious = get_column(name)
        others = [f"{100 * get_column(name, key).mean():.1f}" for key in ("extreme", "smart")]
        per_run_ious = ", ".join(f"{100 * iou:.1f}" for iou in ious.mean(1))
        return [name, format_mean(ious), per_run_ious, f"{100 * (2 * ious / (1 + ious)).mean():.1f}", *others]

    names = [name for name in scores if name.startswith(("dextr", "pointrend"))]
    print_table("Model|IoU|Each run|Dice|Four clicks alone|With smart clicks", [build_row(name) for name in names])
    print_table(
        "Default model|IoU", [[key, format_mean(get_column("default", key))] for key in default if key != "image"]
    )

    rows = [
        [title, "0", format_mean(get_column("polygon-rnn", key)), ""]
        for title, key in (("Box", "box"), ("Automatic", "extreme"))
    ]
    manual_clicks = get_column("polygon-rnn", "manual").mean()
    for threshold in (1, 2, 3, 4):
        clicks, ious = (get_column("polygon-rnn", f"{key}-{threshold}") for key in ("clicks", "iou"))
        rows.append(
            [f"T = {threshold}", format_mean(clicks, 1), format_mean(ious), f"{manual_clicks / clicks.mean():.1f}"]
        )
    print_table(f"Polygon-RNN|Clicks|IoU|Speed-up over {manual_clicks:.1f} clicks by hand", rows)

    pairs = [("pointrend-cropped", "pointrend-uncropped"), ("pointrend-extreme", "pointrend-cropped")]
    pairs += [("dextr-extreme", "dextr-rgb"), ("pointrend-contour", "pointrend-extreme")]
    for inputs, click_count in product(("contour", "posneg"), (1, 5)):
        prefix = f"dextr-{inputs}-{click_count}"
        pairs += [(f"{prefix}-random", "dextr-extreme-longer"), (f"{prefix}-smart", f"{prefix}-random")]
    differences = [
        [
            f"{first} minus {second}",
            *(
                format_mean(get_column(first, key) - get_column(second, key), number_format="+.1f")
                for key in ("random", "smart")
            ),
        ]
        for first, second in pairs
    ]
    print_table("Difference in IoU|Random clicks|Smart clicks", differences)


def _sample_bootstrap_counts(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (_BOOTSTRAP_SAMPLES, count): how often each item occurs in `count` draws with replacement."""
    return rng.multinomial(count, np.full(count, 1 / count), _BOOTSTRAP_SAMPLES)
