"""Keeps other libraries' warnings, logs and prints out of the cell."""

from __future__ import annotations

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def collect(log: list[str]) -> Iterator[None]:
    """Append to `log` whatever is warned, logged or printed inside the block."""
    thread = threading.get_ident()

    def divert(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        line = f"{record.name}: {record.getMessage()}"
        if log[-1:] != [line]:  # a record passes through several handlers
            log.append(line)
        return False

    # A root handler of our own also stops `logging.warning` from installing a lasting one.
    catch_all = logging.StreamHandler()
    catch_all.addFilter(lambda record: record.thread == thread)
    logging.root.addHandler(catch_all)
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    for handler in handlers:
        handler.addFilter(divert)
    printed = io.StringIO()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("default")
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                yield
        finally:
            logging.root.removeHandler(catch_all)
            for handler in handlers:
                handler.removeFilter(divert)
            log.extend(f"{w.category.__name__}: {w.message}" for w in warned)
            if text := printed.getvalue().strip():
                log.append(text)
