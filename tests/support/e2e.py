import os
import secrets

import pytest

from fourclick.processes import Account

ACCOUNT = Account("test@example.com", secrets.token_urlsafe(12), secrets.token_hex(20))
CREDENTIALS = {"BASIC_AUTH_USER": "team", "BASIC_AUTH_PASS": secrets.token_urlsafe(12)}


def skip_unless(present, reason):
    if not present:
        (pytest.fail if os.environ.get("FOURCLICK_NO_SKIPS") else pytest.skip)(reason)
