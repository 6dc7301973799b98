"""This module runs Yosys and ABC in their own processes, since they exit on errors and cannot be interrupted.

Inputs are copied under fixed names, and commands hold only constants and checked identifiers, so no text of the user's
ever becomes a command.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tqdm import tqdm

TIME_LIMIT = 120.0  # seconds

_YOSYS = """
import sys
from pyosys import libyosys
design = libyosys.Design()
for command in sys.argv[1:]:
    libyosys.run_pass(command, design)
"""

# Its input closes when amnn gives up or dies. It then ends its whole group, since Yosys has children too.
_WATCHER = """
import os, shutil, signal, subprocess, sys, threading
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
def stop():
    os.read(0, 1)
    shutil.rmtree(os.getcwd(), ignore_errors=True)
    child.kill() if os.name == "nt" else os.killpg(0, signal.SIGKILL)
threading.Thread(target=stop, daemon=True).start()
sys.exit(child.wait())
"""


class OutOfTime(ValueError):
    """The time limit was reached."""


def require() -> Path:
    """Returns the folder of the Yosys package."""
    package = find_spec("pyosys")
    if package is None:
        raise ImportError("netlists and costs need Yosys: in a clone of amnn, run pip install '.[hardware]'")
    return Path(package.origin or "").parent


def _wait(process: subprocess.Popen[bytes], name: str, time_limit: float) -> None:
    end = time.monotonic() + time_limit
    line = f"{name} is synthesizing: {{elapsed}} of at most {time_limit:g} s"
    with tqdm(bar_format=line, delay=3, miniters=0, leave=False, disable=None) as bar:
        while process.poll() is None:
            left = end - time.monotonic()
            if left <= 0:
                raise OutOfTime(f"{name} did not finish within the time limit of {time_limit:g} s")
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(left, 0.02))
            bar.update(0)


def _run(
    name: str, command: Sequence[str], inputs: Mapping[str, str], outputs: Sequence[str], time_limit: float
) -> list[str]:
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryFile("w+", errors="replace") as log:
        folder = Path(temporary)
        for file, text in inputs.items():
            (folder / file).write_text(text, encoding="utf-8")
        with subprocess.Popen(
            [sys.executable, "-S", "-I", "-c", _WATCHER, *command],
            cwd=folder,
            env={**os.environ, "TMPDIR": temporary},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process:
            _wait(process, name, time_limit)
        if process.returncode or not all((folder / file).exists() for file in outputs):
            log.seek(0)
            text = log.read()
            cause = next(
                (line for line in text.splitlines() if re.search("ERROR|: error:", line)),
                f"{name} failed: {text[-300:]}",
            )
            raise ValueError(re.sub(r"design\.\w+:(\d+)(?:[-.:]\d+)*", r"line \1", cause.replace("ERROR: ", "")))
        return [(folder / file).read_text(encoding="utf-8", errors="replace") for file in outputs]


def run(
    inputs: Mapping[str, str], commands: Sequence[str], outputs: Sequence[str], time_limit: float = TIME_LIMIT
) -> list[str]:
    """Returns the text of the files named in `outputs`, after Yosys has run the commands on the files in `inputs`."""
    require()
    return _run("Yosys", [sys.executable, "-c", _YOSYS, *commands], inputs, outputs, time_limit)


def run_abc(inputs: Mapping[str, str], commands: Sequence[str], outputs: Sequence[str], time_limit: float) -> list[str]:
    """Runs ABC's commands as `run` runs those of Yosys."""
    return _run("ABC", [str(require() / "yosys-abc"), "-s", "-c", "; ".join(commands)], inputs, outputs, time_limit)
