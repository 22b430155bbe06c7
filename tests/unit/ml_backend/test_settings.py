import pytest

from ml_backend.errors import InputError
from ml_backend.settings import read_settings

ENVIRONMENT = {
    "LABEL_STUDIO_URL": "http://localhost:8080",
    "LABEL_STUDIO_API_KEY": "0123abcd",
    "BASIC_AUTH_USER": "team",
    "BASIC_AUTH_PASS": "'a b '",
    "MODEL_DIR": "/srv/my models",
    "DEVICE": "cpu",
    "FOURCLICK_PARTS": "linked",
    "FOURCLICK_DETAIL": "1.5",
    "FOURCLICK_GROUP_FIELD": "",
    "FOURCLICK_TRAIN_EVERY": "",
}


@pytest.fixture
def read_settings_from(monkeypatch):
    def read_from_environment(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        return read_settings()

    return read_from_environment


def test_read_settings_keeps_quotes_and_spaces_in_credentials(read_settings_from):
    assert read_settings_from(ENVIRONMENT).credentials == ("team", "'a b '")


def test_read_settings_uses_default_for_empty_value(read_settings_from):
    assert read_settings_from(ENVIRONMENT).fourclick_train_every == 20


def test_read_settings_strips_carriage_returns(read_settings_from):
    expected_settings = read_settings_from(ENVIRONMENT)
    assert read_settings_from({name: f"{value}\r" for name, value in ENVIRONMENT.items()}) == expected_settings


def test_read_settings_ignores_case_of_keywords(read_settings_from):
    expected_settings = read_settings_from(ENVIRONMENT)
    assert read_settings_from({"DEVICE": "CPU ", "FOURCLICK_PARTS": "Linked"}) == expected_settings


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("MODEL_DIR", '"/srv/models"', "quotes"),
        ("LABEL_STUDIO_API_KEY", "'0123abcd'", "quotes"),
        ("LABEL_STUDIO_API_KEY", "Token 0123abcd", "token alone"),
        ("LABEL_STUDIO_URL", "http://localhost:8080\rLABEL_STUDIO_API_KEY=0123abcd", "one line"),
        ("FOURCLICK_DETAIL", "1,5", "number"),
        ("FOURCLICK_QUALITY", "best", "high"),
    ],
)
def test_read_settings_names_invalid_variable(read_settings_from, name, value, expected_message):
    with pytest.raises(InputError, match=f"{name} is invalid: .*{expected_message}"):
        read_settings_from({name: value})
