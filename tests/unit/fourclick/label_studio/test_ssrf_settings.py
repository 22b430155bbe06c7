from ipaddress import ip_address, ip_network

import pytest

from fourclick.label_studio.connect import build_ssrf_settings

BACKEND_ADDRESS = "172.20.0.9"


@pytest.mark.parametrize("address", [BACKEND_ADDRESS, "172.20.0.8", "172.20.0.10", "127.0.0.1", "169.254.0.1", "::1"])
def test_build_ssrf_settings_allows_only_backend_address(address):
    banned_subnets = build_ssrf_settings(BACKEND_ADDRESS)["USER_ADDITIONAL_BANNED_SUBNETS"].split(",")
    is_banned = any(ip_address(address) in ip_network(subnet) for subnet in banned_subnets)
    assert is_banned == (address != BACKEND_ADDRESS)
