import pytest

from ml_backend.server.status_page.formatting import format_count, format_duration, format_task_counts


@pytest.mark.parametrize(
    ("count", "expected_text"), [(0, "0 tasks"), (1, "1 task"), (2, "2 tasks"), (1001, "1,001 tasks")]
)
def test_format_count(count, expected_text):
    assert format_count(count, "task") == expected_text


@pytest.mark.parametrize(
    ("task_counts", "expected_text"),
    [({"exported": 1}, "1 task exported"), ({"requested": 3, "failed": 1}, "3 tasks requested, 1 failed")],
)
def test_format_task_counts(task_counts, expected_text):
    assert format_task_counts(task_counts) == expected_text


@pytest.mark.parametrize(
    ("seconds", "expected_text"),
    [(0.04, "0.0 s"), (9.94, "9.9 s"), (9.96, "10 s"), (59.6, "1 min 0 s"), (125, "2 min 5 s"), (3790, "1 h 3 min")],
)
def test_format_duration(seconds, expected_text):
    assert format_duration(seconds) == expected_text
