import numpy as np

from ml_backend.polygons.rasterize import encode_rle
from ml_backend.structures.boxes import Box
from training.datasets.structures import BoxInstance, ImageRecord, Instance
from training.detector import to_labeled_image


def test_to_labeled_image_keeps_masks_and_boxes(tmp_path):
    image_record, rle = ImageRecord(tmp_path / "image.png", 4, 4), encode_rle(np.ones((4, 4), bool))
    image_record.path.touch()
    image_record.instances.append(Instance("Cat", rle))
    image_record.box_instances.append(BoxInstance("Dog", Box(1, 1, 3, 2)))
    objects = [(item.label, item.box, item.mask) for item in to_labeled_image(image_record).objects]
    assert objects == [("Cat", Box(0, 0, 4, 4), rle), ("Dog", Box(1, 1, 3, 2), None)]
