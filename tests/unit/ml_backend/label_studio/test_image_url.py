import pytest

from ml_backend.label_studio.labeling_config import ImageTag


@pytest.mark.parametrize(
    ("source", "data", "item_index"),
    [
        ("$a", {"a": "x/1"}, None),
        ("$a", {"a": ["x/0", "x/1"]}, 1),
        ("$a[1]", {"a": ["x/0", "x/1"]}, None),
        ("$a.b", {"a": {"b": "x/1"}}, None),
        ("x/$a", {"a": "1"}, None),
        ("$a", {"$undefined$": "x/1"}, None),
    ],
)
def test_get_image_url_substitutes_task_data(source, data, item_index):
    assert ImageTag("image", source, ()).get_image_url(data, item_index) == "x/1"
