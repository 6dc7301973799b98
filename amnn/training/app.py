"""This module is the command line of amnn-train, amnn-screen and amnn-front."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from amnn.cli.console import plain_warnings
from amnn.native.resources import shipped_folder
from amnn.training.config import Config, FrontConfig, ScreenConfig, validated
from amnn.training.run import run
from amnn.training.signals import Interrupted
from amnn.training.studies.front.competition import front
from amnn.training.studies.screening import screen
from amnn.training.studies.sweeps import record_job

_MISTAKES = ValueError, OSError, ImportError, FloatingPointError
_CONFIG_MISTAKES = HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError
# A file's name that Hydra would read as a number or a truth value, and spell anew.
_UNQUOTED_NAME = re.compile(
    r"^(\+*(?:[\w.]+\.)?(?:output_dir|path|root|weights|multipliers|power|liberty))="
    r"([-+]?[\d._]+(?:e[-+]?\d+)?|true|false|inf|nan)$",
    re.IGNORECASE,
)


def _sweep_job(work: Callable[[Any], Any], schema: type[Config], raw: DictConfig) -> None:
    """Runs one job of a sweep. A failure is recorded, and the sweep goes on."""
    folder = HydraConfig.get().runtime.output_dir
    failure = None
    try:
        config = validated(raw, schema)
        config.output_dir = folder
        work(config)
    except Exception as error:
        failure = str(error) if isinstance(error, _MISTAKES) else traceback.format_exc()
        print(f"error: {failure}", file=sys.stderr)
    record_job(Path(folder), list(HydraConfig.get().overrides.task), failure)


@plain_warnings()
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

    arguments = [_UNQUOTED_NAME.sub(r"\1='\2'", argument) for argument in sys.argv]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(sys, argv=arguments, path=[*sys.path, str(Path.cwd())]))
        patches.enter_context(mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"))  # it then raises its errors
        # From Python 3.14 on, argparse checks help texts and rejects the lazy one that Hydra 1.3 passes.
        if hasattr(argparse.ArgumentParser, "_check_help"):
            patches.enter_context(mock.patch.object(argparse.ArgumentParser, "_check_help"))
        try:
            hydra.main(str(shipped_folder("configs")), name, version_base="1.3")(job)()
        except _CONFIG_MISTAKES as error:
            sys.exit(f"error in the configuration: {error}" + (f"\n{error.__cause__}" if error.__cause__ else ""))


def main() -> None:
    _launch("train", run, Config)


def front_main() -> None:
    _launch("front", front, FrontConfig)


def screen_main() -> None:
    _launch("screen", screen, ScreenConfig)
