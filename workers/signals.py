"""Turns the ways of asking a worker to stop into one event."""

import os
import signal
import sys
import threading


def stop_event(*, supervised: bool) -> threading.Event:
    """Set on SIGTERM and Ctrl-C, and if `supervised`, when standard input closes."""
    stopping = threading.Event()

    def request_stop(*_: object) -> None:
        # From another thread: the interrupted one may hold the event's lock.
        threading.Thread(target=stopping.set).start()

    def await_end_of_input() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        stopping.set()

    signal.signal(signal.SIGTERM, request_stop)
    signal.signal(signal.SIGINT, request_stop)
    if supervised:
        threading.Thread(target=await_end_of_input, daemon=True).start()
    return stopping
