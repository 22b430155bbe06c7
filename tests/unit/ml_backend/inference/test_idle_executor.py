import time

from ml_backend.engines.base import InferenceCancelledError, should_cancel
from ml_backend.inference.idle_executor import IdleExecutor


def test_preempt_suspends_all_queues_and_discards_its_own():
    executor, completed_keys = IdleExecutor(), []

    def create_task(key):
        def run_follow_up():
            completed_keys.append(key)
            return ()

        return lambda: [run_follow_up]

    with executor.preempt("other"):
        executor.schedule("failing", lambda: 1 / 0)
        for key in ("a", "b"):
            executor.schedule(key, create_task(key))
        with executor.preempt("a"):
            assert not completed_keys
    executor.wait_until_idle()
    assert completed_keys == ["b"]


def test_normal_queue_preempts_running_low_priority_task():
    executor, events = IdleExecutor(), []

    def run_normal_task():
        events.append("normal")
        return ()

    def run_low_priority_task():
        if not events:
            events.append("low started")
            executor.schedule("normal", run_normal_task)
        if should_cancel.get()():
            raise InferenceCancelledError
        events.append("low finished")
        return ()

    executor.schedule("low", run_low_priority_task, is_low_priority=True)
    executor.wait_until_idle()
    assert events == ["low started", "normal", "low finished"]


def test_wait_for_foreground_blocks_until_timeout():
    executor, start_time = IdleExecutor(), time.monotonic()
    with executor.preempt("image"):
        executor.wait_for_foreground(0.02)
    assert time.monotonic() - start_time >= 0.02
