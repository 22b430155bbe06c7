from dataclasses import replace

from training.core.config import TrainingConfig
from training.datasets import read_dataset
from training.segmenter.module import SegmenterTrainingModule


def test_segmenter_module_excludes_accepted_predictions_and_test_split(notched_disc_dataset):
    records = read_dataset(notched_disc_dataset).images
    records[-1] = replace(records[-1], instances=[replace(records[-1].instances[0], accepted=True)])
    module = SegmenterTrainingModule(records, TrainingConfig(None))
    used_paths = {record.path for record in module.training_images + module.validation_images}
    assert used_paths == {record.path for record in records[4:-1]}
