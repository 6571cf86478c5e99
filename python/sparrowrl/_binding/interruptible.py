"""Lets Ctrl-C stop a long call, by way of the library's progress callback."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

from sparrowrl._binding import abi
from sparrowrl._binding.library import SLICE_MS


def run_interruptibly(
    work: Callable[[], None], options: abi.spw_file_options | abi.spw_publish_options
) -> None:
    """Runs `work` on a thread, as ctypes would swallow a KeyboardInterrupt in a callback."""
    cancelled = Event()
    options.progress = abi.progress_fn(lambda _user, _done, _total: cancelled.is_set())
    with ThreadPoolExecutor(1, "sparrow-file") as worker:
        # A thread that Ctrl-C catches as it starts is never joined, so it starts with no work.
        worker.submit(int).result()
        try:
            running = worker.submit(work)
            while not running.done():
                wait([running], SLICE_MS / 1000)
        finally:
            cancelled.set()
    running.result()
