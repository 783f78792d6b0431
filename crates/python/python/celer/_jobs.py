"""Waits for the native half's work a moment at a time, so that Ctrl-C and the library's notes get through."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TypeVar

from celer import _native

T = TypeVar("T")

_logger = logging.getLogger("celer")


def outputs(job: _native.Job[T]) -> Iterator[T]:
    """Yields a job's results. Any exception, such as a KeyboardInterrupt, cancels the job."""
    try:
        while not job.is_done():
            output = job.take()
            _log_notes()
            if output is not None:
                yield output
    except Exception:
        _log_notes()
        raise
    finally:
        job.cancel()


def result(job: _native.Job[T]) -> T:
    """Waits for a job that has one result."""
    [output] = outputs(job)
    return output


def _log_notes() -> None:
    for level, message in _native.take_notes():
        _logger.log(level, "%s", message)
