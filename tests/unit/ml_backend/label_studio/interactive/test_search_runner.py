import threading

import pytest

from ml_backend.engines.base import InferenceCancelledError
from ml_backend.errors import BusyError, InputError
from ml_backend.label_studio.interactive import search_runner
from ml_backend.label_studio.interactive.search_runner import MAX_SEARCHES, SearchRunner
from tests.support.waiting import wait_until

RESULT = [{"id": "region"}]


class BlockingSearch:
    """A search function that runs until `finish_event` is set or it is told to stop."""

    def __init__(self):
        self.finish_event, self.start_count, self.was_stopped = threading.Event(), 0, False

    def __call__(self, report_progress, should_stop):
        self.start_count += 1
        report_progress("Searching", 0.25)
        while not self.finish_event.wait(0.005):
            if should_stop():
                self.was_stopped = True
                raise InferenceCancelledError
        return RESULT


@pytest.fixture
def search(monkeypatch):
    monkeypatch.setattr(search_runner, "POLL_WAIT_SECONDS", 0.005)
    function = BlockingSearch()
    yield function
    function.finish_event.set()


def test_poll_search_reports_progress_and_then_the_result_of_one_run(search):
    runner = SearchRunner()
    wait_until(lambda: runner.poll_search("key", search) == (None, 0.25), 10)
    search.finish_event.set()
    assert wait_until(lambda: runner.poll_search("key", search)[0], 10) == RESULT
    assert search.start_count == 1


def test_poll_search_raises_error_of_function():
    def raise_input_error(report_progress, should_stop):
        raise InputError("No example.")

    with pytest.raises(InputError, match="No example"):
        SearchRunner().poll_search("key", raise_input_error)


def test_cancel_search_stops_function(search):
    runner = SearchRunner()
    wait_until(lambda: runner.poll_search("key", search)[1], 10)
    runner.cancel_search("key")
    assert wait_until(lambda: search.was_stopped, 5)


def test_search_stops_when_it_is_no_longer_polled(search, monkeypatch):
    runner = SearchRunner()
    wait_until(lambda: runner.poll_search("key", search)[1], 10)
    monkeypatch.setattr(search_runner, "LEASE_SECONDS", 0.02)
    runner.poll_search("key", search)
    assert wait_until(lambda: search.was_stopped, 5)


def test_poll_search_rejects_searches_beyond_limit(search):
    runner = SearchRunner()
    for key in range(MAX_SEARCHES):
        runner.poll_search(key, search)
    with pytest.raises(BusyError, match="busy with 16 searches"):
        runner.poll_search("one more", search)
