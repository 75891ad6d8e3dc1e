"""The `tune-durable` command. Only `export` imports Ray or unpickles anything."""

import os
import sys

_INTERRUPTED = 130


def main() -> None:
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # Closed by the caller, who wants only the exit code.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (open until exit)
    try:
        # Imported here, so that Ctrl-C during the slow imports is quiet too.
        from tune_durable.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = _INTERRUPTED
    if code == _INTERRUPTED:
        # Requests may still be in flight, and can abort an interpreter that shuts down under them.
        os._exit(code)
    sys.exit(code)
