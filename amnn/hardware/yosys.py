"""Runs Yosys in a process of its own, because it exits on a syntax error and cannot be interrupted.

Inputs are copied under fixed names and commands are constants, so no name of the user's ever becomes a command.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

TIME_LIMIT = 120.0  # seconds

_WORKER = """
import sys
from pyosys import libyosys
design = libyosys.Design()
for command in sys.argv[1:]:
    libyosys.run_pass(command, design)
"""


def require() -> None:
    if find_spec("pyosys") is None:
        raise ImportError("netlists and costs need Yosys: in a clone of amnn, run pip install '.[hardware]'")


def _stop(process: subprocess.Popen[str]) -> None:
    """ABC is Yosys' child, so the whole group goes."""
    if sys.platform == "win32":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGKILL)


def run(
    inputs: Mapping[str, str], commands: Sequence[str], outputs: Sequence[str], time_limit: float = TIME_LIMIT
) -> list[str]:
    """The text of the files named in `outputs`, after the commands have run on the files in `inputs`."""
    require()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, text in inputs.items():
            (folder / name).write_text(text, encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "-c", _WORKER, *commands],
            cwd=folder,
            env={**os.environ, "TMPDIR": temporary},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                log = process.communicate(timeout=time_limit)[0]
            except subprocess.TimeoutExpired:
                raise ValueError(f"Yosys did not finish within the time limit of {time_limit:g} s") from None
            finally:
                if process.poll() is None:
                    _stop(process)
        if process.returncode:
            cause = next((line for line in log.splitlines() if "ERROR" in line), log[-300:])
            raise ValueError(re.sub(r"design\.\w+:(\d+)[-.\d]*", r"line \1", cause.replace("ERROR: ", "")))
        return [(folder / name).read_text(encoding="utf-8", errors="replace") for name in outputs]
