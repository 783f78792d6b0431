"""Runs the tests in one browser. From the folder above: python3 -m page firefox --celer BINARY"""

import argparse
import contextlib
import functools
import sys
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path

from . import chatting, failures, keeping, phone, showing
from .browser import BROWSERS
from .stage import Stage
from .tab import Tab


def run(stage: Stage, test: Callable[[Tab], None], is_phone: bool) -> None:
    with stage.visit(is_phone) as tab:
        test(tab)
        assert not tab.faults(), tab.faults()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("browser", choices=BROWSERS)
    parser.add_argument("--celer", default="../../../target/debug/celer", help="the binary")
    parser.add_argument("-k", default="", metavar="WORDS", help="run only the tests whose names hold this")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stage = Stage(args.celer, args.browser, Path(folder), stack)
        cases = []
        for module in [chatting, keeping, failures, showing, phone]:
            for name, test in vars(module).items():
                label = f"{module.__name__}.{name}"
                if name.startswith("test_") and args.k in label:
                    case = functools.wraps(test)(functools.partial(run, stage, test, module is phone))
                    cases.append(unittest.FunctionTestCase(case, description=label))
        # A page that does not start would keep every test waiting.
        result = unittest.TextTestRunner(verbosity=2, failfast=True).run(unittest.TestSuite(cases))
    sys.exit(0 if result.wasSuccessful() and result.testsRun else 1)


main()
