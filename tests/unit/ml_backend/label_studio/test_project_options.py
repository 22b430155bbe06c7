import pytest

from ml_backend.errors import InputError
from ml_backend.label_studio.schemas import parse_project_options


def test_parse_project_options_ignores_unknown_key():
    assert parse_project_options(' {"train_every": "5", "model_type": "vit_h"}\r\n').train_every == 5


def test_parse_project_options_suggests_name_for_misspelled_key():
    with pytest.raises(InputError, match="'train_every'"):
        parse_project_options('{"Train-Every": 5}')
