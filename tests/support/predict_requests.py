"""Labeling configs, and /predict requests in Label Studio's format. Positions are pixels of the synthetic image."""

import itertools
from pathlib import Path

import numpy as np

from fourclick.label_studio.config_builder import build_labeling_config
from tests.support import synthetic_image
from tests.support.synthetic_image import SIZE

CONFIG = build_labeling_config(["Cat", "Dog"])
CLASSES = '<Label value="Cat"/><Label value="Dog"/>'
IMAGE = '<Image name="image" value="$image"/>'
BOX_CONFIG = f"""<View>{IMAGE}
  <PolygonLabels name="poly" toName="image" smart="false">{CLASSES}</PolygonLabels>
  <Rectangle name="box" toName="image" smartOnly="true"/><KeyPoint name="inside" toName="image" smartOnly="true"/>
</View>"""
BRUSH_CONFIG = f"""<View>{IMAGE}
  <BrushLabels name="mask" toName="image">{CLASSES}</BrushLabels>
  <KeyPointLabels name="inside" toName="image" smart="true">{CLASSES}</KeyPointLabels>
  <RectangleLabels name="box" toName="image" smart="true">{CLASSES}</RectangleLabels>
</View>"""
TWO_GROUP_CONFIG = f"""<View>{IMAGE}
  <PolygonLabels name="walls" toName="image"><Label value="Tile"/></PolygonLabels>
  <PolygonLabels name="dishes" toName="image"><Label value="Plate"/></PolygonLabels>
</View>"""
V1_SCRIPT = Path(__file__).with_name("data").joinpath("editor_script_v1.user.js").read_text(encoding="utf-8")
"""The first release of the editor script, which users may still have installed."""
_region_ids = itertools.count()


def build_result_item(control, item_type, value, **fields):
    return {
        "id": f"r{next(_region_ids)}",
        "from_name": control,
        "to_name": "image",
        "type": item_type,
        "value": value,
    } | fields


def to_percent(points):
    return (np.array(points) * 100 / SIZE).tolist()


def build_click(point, tool="inside", positive=True, label="Cat", **fields):
    x, y = to_percent(point)
    return build_result_item(
        tool, "keypoint", {"x": x, "y": y, "labels": [label] if label else []}, is_positive=positive, **fields
    )


def build_extreme_clicks(shape, **options):
    return [build_click(point, "outline", **options) for point in synthetic_image.compute_extreme_points(shape)]


def build_box(shape):
    (x, y), (right, bottom) = to_percent(np.reshape(shape.bounds, (2, 2)))
    return build_result_item("box", "rectangle", {"x": x, "y": y, "width": right - x, "height": bottom - y})


def build_polygon(shape, label="Cat", **fields):
    value = {"points": to_percent(shape.exterior.coords[:-1]), "polygonlabels": [label]}
    return build_result_item("poly", "polygonlabels", value, **fields)


def build_touch(points, width=12, touch_type="add"):
    flat = np.ravel(to_percent(points)).tolist()
    return {"type": touch_type, "relativePoints": flat, "relativeStrokeWidth": 100 * width / SIZE[0]}


def build_stroke(label, *touches):
    return build_result_item("stroke", "brushlabels", {"touches": list(touches), "brushlabels": [label]})


def build_script_prompt(region, prompt_type):
    return region | {"type": region["type"].removesuffix("labels"), "prompt_type": prompt_type}


def build_predict_request(
    image_url, clicks, config=CONFIG, draft=None, stale_draft=None, user="ann", script=None, **task_fields
):
    """Build a request body. `clicks` is `context.result`, or None for no context, and `script` is `context.fourclick`.

    `draft` has the regions of a draft that was saved after `clicks`, and `stale_draft` those of one saved before them.
    """
    draft_items = stale_draft if draft is None else [*draft, *(clicks or [])]
    drafts = [] if draft_items is None else [{"user": user, "result": draft_items}]
    context = None if clicks is None else {"result": clicks} | ({} if script is None else {"fourclick": script})
    tasks = [{"id": 7, "data": {"image": image_url}, "drafts": drafts} | task_fields]
    return {"tasks": tasks, "project": "1.1700000000", "label_config": config, "params": {"context": context}}
