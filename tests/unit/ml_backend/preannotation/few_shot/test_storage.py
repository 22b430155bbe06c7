import numpy as np
import pytest

from ml_backend.modeling.checkpoint import DetectorConfig, create_checkpoint, load_checkpoint, write_checkpoint
from ml_backend.preannotation.few_shot.storage import create_few_shot_checkpoint, get_dense_head, with_class_settings

STATE_DICT = {"probe.hidden_weight": np.random.default_rng(0).random((100, 100), np.float32)}
CONFIG = DetectorConfig(classes=["a", "b"], tile_size=384, threshold=0.45, kind="few_shot")
DETECTOR = create_few_shot_checkpoint(STATE_DICT, CONFIG, {}, None)


def test_write_checkpoint_stores_what_is_served_from_memory(tmp_path):
    detector = with_class_settings(DETECTOR, {"a": 0.7}, ["b"])
    write_checkpoint(tmp_path, detector)
    loaded = load_checkpoint(tmp_path, "detector")
    assert loaded.metadata == detector.metadata
    assert np.array_equal(loaded.state_dict["probe.hidden_weight"], detector.state_dict["probe.hidden_weight"])


@pytest.mark.parametrize(
    ("class_thresholds", "withheld_classes", "expected_same_hash"),
    [({}, [], True), ({"a": 0.7}, [], False), ({}, ["b"], False)],
)
def test_with_class_settings_changes_hash_with_settings(class_thresholds, withheld_classes, expected_same_hash):
    updated = with_class_settings(DETECTOR, class_thresholds, withheld_classes)
    assert (updated.metadata.sha256 == DETECTOR.metadata.sha256) == expected_same_hash


@pytest.mark.parametrize("threshold", [-0.1, 1.5, float("nan")])
def test_with_class_settings_rejects_threshold_outside_unit_range(threshold):
    with pytest.raises(ValueError, match="class_thresholds"):
        with_class_settings(DETECTOR, {"a": threshold})


def test_create_few_shot_checkpoint_retains_dense_head_across_updates():
    dense_config = DetectorConfig(classes=["a"], tile_size=500, threshold=0.4)
    detector = create_checkpoint({"weight": np.ones(3, np.float32)}, {}, dense_config)
    for _ in range(2):
        detector = create_few_shot_checkpoint(STATE_DICT, CONFIG, {}, get_dense_head(detector))
    assert get_dense_head(detector).config.model_dump() == {"classes": ["a"], "tile": 500, "threshold": 0.4}
    assert list(get_dense_head(detector).state_dict) == ["weight"]
