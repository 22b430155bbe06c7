import re
from collections import Counter

from ml_backend.label_studio.editor_script import build_editor_script, get_script_version, parse_script_version
from tests.support.predict_requests import V1_SCRIPT


def test_parse_script_version_reads_header():
    assert parse_script_version(build_editor_script("http://localhost:8080")) == get_script_version()
    assert parse_script_version(V1_SCRIPT) is None


def test_build_editor_script_uses_url_only_in_header():
    header, source = build_editor_script("http://studio.example").split("// ==/UserScript==")
    assert "@match        http://studio.example/*" in header
    assert "studio.example" not in source


def test_build_editor_script_merges_modules_without_name_collision():
    script = build_editor_script("")
    assert not re.search(r"^(import|export) ", script, re.MULTILINE)
    name_counts = Counter(re.findall(r"^(?:async function|function|class|const|let) (\w+)", script, re.MULTILINE))
    assert max(name_counts.values()) == 1
