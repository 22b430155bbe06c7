from ml_backend.preannotation.detector_router import assign_classes


def test_assign_classes_matches_names_case_insensitively(pipeline):
    class_aliases = {"CAT": (), "Traffic_Light": (), "Van": ("Car", "truck"), "car": (), "Tumour": ()}
    assignment = assign_classes(pipeline.model, class_aliases)
    assert assignment.coco_classes == {"car": "car", "truck": "Van", "traffic light": "Traffic_Light", "cat": "CAT"}
    assert assignment.unsupported_classes == ["Tumour"]
