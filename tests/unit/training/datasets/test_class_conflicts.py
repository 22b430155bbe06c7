import pytest

from ml_backend.label_studio.labeling_config import parse_labeling_config
from ml_backend.label_studio.schemas import parse_regions
from tests.support.dataset_documents import build_item, build_json_export, read_document
from training.datasets.class_conflicts import (
    MAX_DETAILED_TASKS,
    list_candidate_classes,
    log_class_conflicts,
)
from training.datasets.structures import ClassConflict

CONFIG = """<View><Image name="image" value="$image"/>
<Labels name="selector" toName="image"><Label value="Car"/><Label value="Person"/><Label value="Bus"/></Labels>
<Labels name="visibility" toName="image"><Label value="Occluded"/></Labels>
<PolygonLabels name="poly" toName="image"><Label value="Car" alias="c"/><Label value="Person"/></PolygonLabels>
<PolygonLabels name="signs" toName="image"><Label value="Stop"/></PolygonLabels>
<BrushLabels name="stroke" toName="image"><Label value="Include"/><Label value="Exclude"/></BrushLabels></View>"""
IMAGE_TAG = parse_labeling_config(CONFIG)["image"]


def build_result(**labels_by_control):
    return [
        build_item("a", IMAGE_TAG.get_control(name).type, labels, from_name=name)
        for name, labels in labels_by_control.items()
    ]


@pytest.mark.parametrize(
    ("result", "expected_classes"),
    [
        (build_result(poly=["Person"]), ["Person"]),
        (build_result(poly=["Person"], selector=["Person"]), ["Person"]),
        (build_result(poly=["Person"], selector=["PERSON"]), ["Person"]),
        (build_result(poly=["Person"], selector=[]), ["Person"]),
        (build_result(poly=[], selector=["Person"]), ["Person"]),
        (build_result(poly=["c"], selector=["Car"]), ["c"]),
        (build_result(poly=["Person"], visibility=["Occluded"]), ["Person"]),
        (build_result(poly=["Person"], stroke=["Include"]), ["Person"]),
        (build_result(poly=["Person"], selector=["Car"]), ["Person", "Car"]),
        (build_result(selector=["Car"], poly=["Person"]), ["Person", "Car"]),
        (build_result(poly=["Person"], selector=["Bus"]), ["Person", "Bus"]),
        (build_result(poly=["Person", "c"]), ["Person", "c"]),
        (build_result(poly=["Person"], selector=["Person", "Car"]), ["Person", "Car"]),
        (build_result(poly=["Person"], signs=["Stop"]), ["Person", "Stop"]),
    ],
)
def test_list_candidate_classes_returns_distinct_classes(result, expected_classes):
    (region,) = parse_regions(result, "polygon")
    assert list_candidate_classes(region, IMAGE_TAG) == expected_classes


def test_read_export_reports_conflict_by_task(tmp_path, caplog):
    tasks = [
        *build_json_export({"result": build_result(poly=["Car"], selector=["Car"])}, task_id=4),
        *build_json_export({"result": build_result(poly=["Car"], selector=["Person"])}, task_id=5),
    ]
    dataset = read_document(tmp_path, tasks)
    assert [image.instances[0].label for image in dataset.images] == ["Car", "Car"]
    assert dataset.class_conflicts == [ClassConflict(5, "a", ["Car", "Person"])]
    assert "Task 5: region 'a' has the classes 'Car', 'Person' and is labeled 'Car'." in caplog.text
    assert "Task 4" not in caplog.text


@pytest.mark.parametrize(
    ("predicted_label", "result", "expected_label", "expected_conflict_count"),
    [
        ("Car", build_result(poly=["Car"], selector=["Person"]), "Person", 0),  # a class key was pressed
        ("Car", build_result(poly=["Person"], selector=["Car"]), "Person", 0),  # relabeled with the polygon tag
        (None, build_result(poly=["Car"], selector=["Person"]), "Car", 1),
        ("Bus", build_result(poly=["Car"], selector=["Person"]), "Car", 1),
        ("Car", build_result(poly=["Car", "Person"]), "Car", 1),
        ("Car", build_result(poly=["Car"], visibility=["Occluded"]), "Car", 1),  # an attribute never becomes the class
    ],
)
def test_read_export_resolves_conflict_from_provenance(
    tmp_path, predicted_label, result, expected_label, expected_conflict_count
):
    metadata = {"fourclick": {"model": "fourclick-00000000", "clicks": 4, "label": predicted_label}}
    result = [item | {"meta": metadata} for item in result] + [build_item("b", labels=["Person"])]
    dataset = read_document(tmp_path, build_json_export({"result": result}))
    assert dataset.images[0].instances[0].label == expected_label
    assert len(dataset.class_conflicts) == expected_conflict_count


def test_log_class_conflicts_lists_remaining_tasks_in_one_warning(caplog):
    log_class_conflicts([ClassConflict(task_id, "a", ["Car", "Bus"]) for task_id in range(MAX_DETAILED_TASKS + 2)])
    assert len(caplog.messages) == MAX_DETAILED_TASKS + 1
    assert caplog.messages[-1].endswith(f": {MAX_DETAILED_TASKS}, {MAX_DETAILED_TASKS + 1}.")
