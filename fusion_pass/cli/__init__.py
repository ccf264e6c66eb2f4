"""The `fusion-pass` command. Importing this is quick, so that `main` can catch an early Ctrl-C."""

import io
import os
import signal
import sys
import warnings

__all__ = ["app", "main"]

INTERRUPTED = 130


def __getattr__(name: str) -> object:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusion_pass.cli.commands import app

    return app


def main() -> None:
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    caught = [x for x in stops if signal.getsignal(x) is not signal.SIG_IGN]  # as nohup has it
    # An exception would be lost in some import, or be reported as a broken installation.
    for number in caught:
        signal.signal(number, _stop_at_once)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # or a closed pipe would exit as a mismatch does
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from fusion_pass.cli.commands import app

    try:
        for number in caught:
            signal.signal(number, signal.default_int_handler)  # so temporary files are removed
        app(prog_name="fusion-pass")
    except KeyboardInterrupt:
        _stop_at_once()
    finally:
        for number in caught:
            signal.signal(number, _stop_at_once)


def _stop_at_once(*_: object) -> None:
    os.write(2, b"error: interrupted\n")
    os._exit(INTERRUPTED)
