"""One of a node's processes tells a failure that all of them found."""

import os
import threading
import time

from trimtab.launch import causes


def test_one_tells_and_none_ends_before():
    events = []

    def tell():
        time.sleep(0.2)
        events.append("told")

    def process():
        causes.tell_once(f"test {os.getpid()}", 4, tell)
        events.append("ended")

    threads = [threading.Timer(delay, process) for delay in (0, 0.05, 0.1, 0.5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["told", *["ended"] * 4]


def test_a_process_that_never_comes_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(causes, "_LATEST_SIBLING", 0.01)
    told = []
    for attempt in range(2):
        causes.tell_once(f"test {os.getpid()}", 2, lambda n=attempt: told.append(n))
    assert told == [0, 1]
