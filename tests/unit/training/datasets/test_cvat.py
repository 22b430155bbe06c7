import pytest

from ml_backend.errors import InputError
from tests.support.dataset_documents import list_areas, list_boxes, read_files

DOCUMENT = """<annotations><image name="a.png" subset="Validation" width="5" height="4">
<polygon label="cat" points="1,1;3,1;3,3;1,3" group_id="2"><attribute name="color">gray</attribute></polygon>
<mask label="cat" rle="1, 1, 2" left="3" top="0" width="2" height="2" group_id="2"/>
<box label="dog" xtl="0" ytl="1" xbr="4" ybr="3" rotation="90"/>
<polyline label="road" points="0,0;1,1"/>
<tag label="night"/>
</image></annotations>"""


def test_read_cvat_reads_shapes_tags_and_subset(tmp_path):
    files = {"annotations.xml": DOCUMENT, "images/Validation/a.png": None, "images/Train/a.png": None}
    dataset = read_files(tmp_path, files)
    (image,) = dataset.images
    assert list_areas(dataset) == [("cat", 5)]
    assert image.instances[0].decode_mask()[0, 4]
    assert image.instances[0].attributes == {"color": "gray"}
    assert list_boxes(dataset) == [("dog", [1, 0, 3, 4])]
    assert (image.path.parent.name, image.split, image.attributes) == ("Validation", "val", {"night": True})
    assert dataset.notes["shapes skipped: unsupported type `polyline`"] == 1


def test_read_cvat_rejects_video_format(tmp_path):
    with pytest.raises(InputError, match="CVAT for video"):
        read_files(tmp_path, {"annotations.xml": "<annotations><track/></annotations>"})
