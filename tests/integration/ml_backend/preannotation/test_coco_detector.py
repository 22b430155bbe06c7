import json

from ml_backend.preannotation.coco_detector import COCO_CLASS_IDS, DETR_CHECKPOINT


def test_coco_class_ids_match_checkpoint_config():
    names_by_id = json.loads(DETR_CHECKPOINT.download_file("config.json").read_text())["id2label"]
    assert len(COCO_CLASS_IDS) == 80
    assert [names_by_id[str(class_id)] for class_id in COCO_CLASS_IDS.values()] == list(COCO_CLASS_IDS)
