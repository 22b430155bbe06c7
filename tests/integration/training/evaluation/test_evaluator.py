import re

from ml_backend.polygons.postprocess import PolygonOptions
from training.datasets import read_dataset
from training.evaluation.evaluator import evaluate_samples, select_samples


def test_evaluate_samples_prints_progress_lines_when_redirected(pipeline, notched_disc_dataset, capsys):
    samples = select_samples(read_dataset(notched_disc_dataset).images, 2, 0)
    evaluate_samples(pipeline, samples, PolygonOptions(), ())
    output = capsys.readouterr()
    assert re.search(r"Evaluating\D*0%", output.err.splitlines()[0])
    assert not output.out
