"""Synthetic images with red discs, green squares and blue triangles, for the few-shot detector."""

from functools import partial

import numpy as np
import shapely

from ml_backend.polygons.rasterize import encode_rle, rasterize_shape
from ml_backend.preannotation.few_shot.labels import LabeledImage, LabeledObject
from ml_backend.structures.boxes import Box
from ml_backend.structures.image import InputImage
from tests.support.predict_requests import IMAGE, build_result_item

SIZE = 256
COLORS = {"disc": (220, 50, 40), "square": (50, 200, 70), "triangle": (60, 90, 230)}
_TOOL_TAGS = {"poly": "PolygonLabels", "box": "RectangleLabels"}


def generate_scene(seed):
    """Return the image and its objects: 3 of each class, at random cells of a 3 x 3 grid."""
    rng = np.random.default_rng(seed)
    pixels, objects = rng.integers(40, 70, (SIZE, SIZE, 3), np.uint8), []
    for cell, label in zip(rng.permutation(9), list(COLORS) * 3, strict=True):
        x, y = 48 + 80 * np.array(divmod(cell, 3)) + rng.integers(-8, 9, 2)
        radius = rng.integers(18, 26)
        shape = {
            "disc": shapely.Point(x, y).buffer(radius),
            "square": shapely.box(x - radius, y - radius, x + radius, y + radius),
            "triangle": shapely.Polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)]),
        }[label]
        mask = rasterize_shape(shape, SIZE, SIZE)
        pixels[mask] = COLORS[label]
        objects.append(LabeledObject(label, Box(*shape.bounds), encode_rle(mask)))
    return InputImage.from_pixels(pixels), objects


def create_labeled_image(seed, classes=("disc", "square"), **fields):
    """Label only `classes`. `fields` overrides fields of the `LabeledImage`."""
    image, objects = generate_scene(seed)
    labeled_objects = [item for item in objects if item.label in classes]
    defaults = {"load_image": partial(InputImage.from_pixels, image.pixels), "objects": labeled_objects}
    return LabeledImage(f"scene {seed}", **defaults | fields)


def build_config(classes):
    labels = "".join(f'<Label value="{name}"/>' for name in classes)
    tools = (f'<{tag} name="{name}" toName="image">{labels}</{tag}>' for name, tag in _TOOL_TAGS.items())
    return f"<View>{IMAGE}{''.join(tools)}</View>"


def build_disc_boxes(seed):
    """Return a Label Studio result with a rectangle around each disc of the scene."""
    result = []
    for box in (item.box for item in generate_scene(seed)[1] if item.label == "disc"):
        geometry = {"x": box.left, "y": box.top, "width": box.width, "height": box.height}
        value = {key: 100 * pixels / SIZE for key, pixels in geometry.items()} | {"rectanglelabels": ["disc"]}
        result.append(build_result_item("box", "rectanglelabels", value))
    return result
