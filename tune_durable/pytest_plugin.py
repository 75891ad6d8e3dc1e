"""`pytest --tune-durable`: runs any suite with `install()` active, in its subprocesses too.

Without the flag this does nothing, and imports no Ray.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tune_durable import autoinstall

# Python runs the first `sitecustomize` on its path, so ours passes on to any that it hides.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys

if importlib.util.find_spec("tune_durable"):
    import tune_durable.autoinstall

    tune_durable.autoinstall.activate()

later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
if hidden:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules["sitecustomize"])
"""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--tune-durable",
        action="store_true",
        help="make every Ray Tune experiment durable, as tune_durable.install() does",
    )


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("tune_durable"):
        return
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    if not hasattr(config, "workerinput"):  # A worker of pytest-xdist inherits all of this.
        tally = cleanup.enter_context(_reaching_subprocesses())
        config.pluginmanager.register(_Report(tally))
    config.pluginmanager.register(_Reinstall())
    cleanup.callback(autoinstall.deactivate)
    autoinstall.activate()


@contextmanager
def _reaching_subprocesses() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix="tune-durable-") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        Path(folder, "sitecustomize.py").write_text(_SITECUSTOMIZE)
        tally = Path(folder, "experiments")
        tally.touch()
        patch.setenv("PYTHONPATH", folder, prepend=os.environ.get("PYTHONPATH") and os.pathsep)
        patch.setenv(autoinstall.TALLY_VARIABLE, str(tally))
        yield tally


class _Reinstall:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        autoinstall.activate()  # An earlier test may have called `uninstall`.


class _Report:
    def __init__(self, tally: Path) -> None:
        self._tally = tally

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        count = self._tally.stat().st_size
        terminalreporter.write_line(
            f"tune_durable: {count} experiment{'' if count == 1 else 's'} went through the journal"
        )
