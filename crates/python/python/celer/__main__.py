"""The `celer` command, which `python -m celer` runs too."""

import os
import signal
import sys

from celer import _native

_STDERR = 2


def main() -> int:
    """Runs the command as its own binary would, and returns its exit status."""
    _restore_signals()
    _fill_closed_streams()
    return _native.main(["celer", *sys.argv[1:]])


def _restore_signals() -> None:
    # Python's handler only takes a note, which nothing reads until the command is over. It is not installed
    # in a process that was started with the signal ignored, and that must stay so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def _fill_closed_streams() -> None:
    """Does what Rust does as a program starts, so that no file takes the place of a closed stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(descriptor)


if __name__ == "__main__":
    sys.exit(main())
