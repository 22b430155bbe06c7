import json
import subprocess
import sys

PROGRAM = """
import json, sys, warnings
from PIL import Image

def get_state():
    return [Image.MAX_IMAGE_PIXELS, id(Image._decompression_bomb_check)]

# Dependencies install their own filters on import. Record only the calls that fourclick's modules make.
filter_callers = []
def record_callers(function):
    def wrapper(*args, **kwargs):
        filter_callers.append(sys._getframe(1).f_globals["__name__"])
        return function(*args, **kwargs)
    return wrapper
warnings.filterwarnings, warnings.simplefilter = map(record_callers, (warnings.filterwarnings, warnings.simplefilter))

state_before = get_state()
from fourclick import Segmenter
Segmenter().segment(sys.argv[1], box=(620, 60, 840, 220)).mask()
print(json.dumps([state_before, get_state(), filter_callers]))
"""


def test_segmenter_changes_neither_pillow_limit_nor_warning_filters(synthetic_image_path):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, synthetic_image_path], text=True)
    expected_state, state, filter_callers = json.loads(output)
    assert state == expected_state
    assert [name for name in filter_callers if name.startswith(("fourclick", "ml_backend"))] == []
