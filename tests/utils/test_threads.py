"""`run_in_threads`."""

import functools
import threading

import pytest

from jopprl.utils.threads import run_in_threads


def test_tasks_run_at_once_and_their_results_keep_their_order():
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_others(index):
        barrier.wait()
        return index

    assert list(run_in_threads((functools.partial(wait_for_others, index) for index in range(9)), 3)) == [*range(9)]


def test_results_before_a_failure_to_make_a_task_are_yielded():
    def list_tasks():
        yield from (lambda: 1, lambda: 2)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(run_in_threads(list_tasks(), 4))
    assert results == [1, 2]


def test_failed_task_stops_the_later_ones():
    started = []

    def run_task(index):
        started.append(index)
        return 1 / index

    with pytest.raises(ZeroDivisionError):
        list(run_in_threads((functools.partial(run_task, index) for index in range(100)), 2))
    assert len(started) <= 4
