"""The command line."""

import argparse
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ..resources import shipped_folder
from .config import Config, FrontConfig, ScreenConfig, validated
from .front import front
from .run import run
from .screening import screen
from .signals import Interrupted
from .sweeps import record_job

_MISTAKES = ValueError, OSError, ImportError, FloatingPointError


def _sweep_job(work: Callable[[Any], Any], schema: type[Config], raw: DictConfig) -> None:
    """A failure is recorded, and the sweep goes on."""
    folder, failure = HydraConfig.get().runtime.output_dir, None
    try:
        config = validated(raw, schema)
        config.output_dir = folder
        work(config)
    except Exception as error:
        failure = str(error) if isinstance(error, _MISTAKES) else traceback.format_exc()
        print(f"error: {failure}", file=sys.stderr)
    record_job(Path(folder), list(HydraConfig.get().overrides.task), failure)


def _job(work: Callable[[Any], Any], schema: type[Config], raw: DictConfig) -> None:
    try:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            _sweep_job(work, schema, raw)
        else:
            work(validated(raw, schema))
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_code)
    except _MISTAKES as error:
        sys.exit(f"error: {error}")


def _launch(name: str, work: Callable[[Any], Any], schema: type[Config]) -> None:
    def job(raw: DictConfig) -> None:
        _job(work, schema, raw)

    # From Python 3.14 on, argparse checks help texts and rejects the lazy one that Hydra 1.3 passes.
    checks_help = hasattr(argparse.ArgumentParser, "_check_help")
    with mock.patch.object(argparse.ArgumentParser, "_check_help") if checks_help else nullcontext():
        hydra.main(str(shipped_folder("configs")), name, version_base="1.3")(job)()


def main() -> None:
    _launch("train", run, Config)


def front_main() -> None:
    _launch("front", front, FrontConfig)


def screen_main() -> None:
    _launch("screen", screen, ScreenConfig)
