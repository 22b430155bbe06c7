import json

import pytest

from fourclick.demo.run import load_or_create_account
from fourclick.processes import Account
from ml_backend.errors import InputError

VERSION_1_LOGIN = '{"format": 1, "email": "demo@example.com", "password": "example-password", "token": "0123abcd"}'


@pytest.fixture
def login_path(tmp_path):
    return tmp_path / "login.json"


def test_load_or_create_account_reads_version_1_unchanged(login_path):
    login_path.write_text(VERSION_1_LOGIN)
    assert load_or_create_account(login_path) == Account("demo@example.com", "example-password", "0123abcd")
    assert login_path.read_text() == VERSION_1_LOGIN


def test_load_or_create_account_stores_new_account(login_path):
    account = load_or_create_account(login_path)
    expected_fields = {"format": 1, "email": account.email, "password": account.password, "token": account.token}
    assert json.loads(login_path.read_text()) == expected_fields


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}'])
def test_load_or_create_account_rejects_corrupt_file_without_replacing_it(login_path, content):
    login_path.write_text(content)
    with pytest.raises(InputError, match=r"login\.json is corrupt"):
        load_or_create_account(login_path)
    assert login_path.read_text() == content
