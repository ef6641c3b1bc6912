"""What a checked Python process does about an exception that nothing catches."""

from __future__ import annotations

import sys
import threading
import traceback
from types import TracebackType


def install() -> None:
    show, show_of_thread = sys.excepthook, threading.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        checked = sys.modules.get("tilewright.sim.checked")
        if checked is None or not isinstance(error, checked.FindingsError):
            show(kind, error, trace)
            return
        # The command's report is about to show the findings. Only the way to the launch is new.
        frame = traceback.extract_tb(trace)[0]
        print(f"{frame.filename}:{frame.lineno}: stopped at a launch with errors", file=sys.stderr)

    def hook_of_thread(failure: threading.ExceptHookArgs) -> None:
        """Python exits with 0 all the same, though the thread's later launches never came."""
        if failure.exc_type is not SystemExit:
            from tilewright.sim import spool

            spool.send(f"a thread failed with {failure.exc_type.__name__}")
        show_of_thread(failure)

    sys.excepthook, threading.excepthook = hook, hook_of_thread
