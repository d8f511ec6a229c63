"""Hears SIGINT, SIGTERM and SIGUSR1 at once.

Python runs a handler only when the main thread next runs Python, which a step or a load may put off
for minutes. So the signals' numbers go through a pipe to a thread.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def listening(on_signal: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Only the main thread can listen; on any other, this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard, told = os.pipe()
    os.set_blocking(told, False)

    def relay() -> None:
        while number := os.read(heard, 1):
            if number[0] in STOP_SIGNALS:
                on_signal(signal.Signals(number[0]))

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    pipe_before = signal.set_wakeup_fd(told)
    handlers_before = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers_before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(pipe_before)
        os.close(told)
        thread.join()
        os.close(heard)
