from ml_backend.preannotation.few_shot.fitting import MAX_TRAINING_IMAGES, subsample_labeled_images
from ml_backend.preannotation.few_shot.labels import LabeledImage, LabeledObject
from ml_backend.structures.boxes import Box

BOX = Box(0, 0, 10, 10)
# The oldest image is the only one of its class, and the other 10,000 cycle through 49 classes.
IMAGES = [
    LabeledImage(str(index), None, [LabeledObject(f"class {index % 49}" if index else "rare", BOX)])
    for index in range(10_001)
]


def select_image_ids(images):
    return {image.image_id for image in subsample_labeled_images(images)}


def test_subsample_labeled_images_is_bounded():
    assert len(subsample_labeled_images(IMAGES)) == MAX_TRAINING_IMAGES


def test_subsample_labeled_images_keeps_oldest_image_of_rare_class():
    assert "0" in select_image_ids(IMAGES)


def test_subsample_labeled_images_adds_only_the_new_image():
    assert select_image_ids(IMAGES) - select_image_ids(IMAGES[:-1]) == {"10000"}


def test_subsample_labeled_images_skips_empty_image_that_says_nothing():
    images = [
        LabeledImage("background", None),
        LabeledImage("rejected", None, negatives=[BOX], is_exhaustive=False),
        LabeledImage("unlabeled", None, is_exhaustive=False),
    ]
    assert select_image_ids(images) == {"background", "rejected"}
