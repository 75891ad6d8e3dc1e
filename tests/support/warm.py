"""A process that has imported Tune, and forks when a driver or a Ray worker is wanted.

Importing Tune takes seconds and a script starts about ten processes, so this is most of the cost.
The parent only imports: it connects to no cluster and switches nothing on.

    warm.py serve SOCKET MODULE ... until its standard input closes
    warm.py run SOCKET FILE ...     as `python FILE ...`; needs only the standard library
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback

_IMPORTS = (
    "ray.tune",
    "ray.dag",
    "pandas",
    "tensorboardX",
    "botocore.session",
    "s3fs",
    "tune_durable",
)
_CONTEXT = "--serialized-runtime-env-context="


def start(address, arguments, environment, output=(1, 2)):
    """Returns a connection. It closes when the process ends, and closing it ends the process."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], output)
    connection.sendall(json.dumps([arguments, environment]).encode() + b"\n")
    return connection


def serve(address, *more_imports):
    for name in *_IMPORTS, *more_imports:
        importlib.import_module(name)
    with contextlib.suppress(ImportError):  # Where it is installed, each worker of Ray's loads it.
        importlib.import_module("pydantic.v1")
    gc.freeze()  # Or each fork's collections would walk, and so copy, all that was imported.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print(sys.modules["tune_durable"].__path__[0], flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    try:
                        _become(connection)
                    except Exception:
                        traceback.print_exc()
                    finally:
                        os._exit(0)


def _become(connection):
    os.setsid()  # Ray may signal a worker's whole group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, descriptor in enumerate(socket.recv_fds(connection, 1, 2)[1], 1):
        os.dup2(descriptor, number)
    sys.argv, environment = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["numpy"].random.seed()  # Or every fork would draw the same numbers.
    threading.Thread(target=_end_with, args=[connection], daemon=True).start()
    if sys.argv[0].endswith("setup_worker.py"):
        _set_up_worker()
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with(connection):
    connection.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


def _set_up_worker():
    """Ray's own set-up would apply the job's variables and then start a fresh Python."""
    for argument in sys.argv:
        if argument.startswith(_CONTEXT):
            os.environ.update(json.loads(argument.removeprefix(_CONTEXT))["env_vars"])
    sys.argv = [each for each in sys.argv[1:] if not each.startswith((_CONTEXT, "--language"))]


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(*sys.argv[2:])
    else:
        start(sys.argv[2], sys.argv[3:], dict(os.environ)).recv(1)
