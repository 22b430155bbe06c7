import json
import shutil

import fourclick
from tests.support import notched_discs
from tests.support.fast_training import SEGMENTER_SCHEDULE, apply_fast_schedule
from tests.support.python_recipes import TRAINING_RECIPE


def test_training_recipe_preannotates_with_trained_model(tmp_path, monkeypatch):
    monkeypatch.setitem(SEGMENTER_SCHEDULE, "default_steps", 4)
    apply_fast_schedule(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels").mkdir()
    notched_disc_dataset = notched_discs.write_dataset(tmp_path / "labels", range(3), 1)
    (tmp_path / "unlabeled").mkdir()
    shutil.copy(notched_disc_dataset / "images" / "0.png", tmp_path / "unlabeled")  # an image of the test split
    exec(TRAINING_RECIPE, {"fourclick": fourclick})
    document = json.loads((tmp_path / "unlabeled.json").read_text())
    assert [category["name"] for category in document["categories"]] == [notched_discs.LABEL]
    assert document["annotations"]
