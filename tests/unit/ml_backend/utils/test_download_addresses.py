"""Classification of IP addresses. These tests open no connection."""

import pytest

from ml_backend.utils.download import is_allowed_address


@pytest.mark.parametrize("address", ["127.0.0.1", "10.0.0.5", "192.168.1.2", "::1", "fd12::1", "93.184.216.34"])
def test_is_allowed_address_accepts_loopback_private_and_public(address):
    assert is_allowed_address(address)


@pytest.mark.parametrize(
    "address",
    ["169.254.169.254", "fe80::1%eth0", "::ffff:169.254.0.1", "64:ff9b::a9fe:1", "2002:a9fe:1::", "fd00:ec2::254"],
)
def test_is_allowed_address_rejects_link_local_and_metadata(address):
    assert not is_allowed_address(address)
