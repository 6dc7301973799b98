"""The command line."""

import argparse
import sys
from contextlib import nullcontext
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from ..resources import shipped_folder
from .config import validated
from .run import run
from .signals import Interrupted


def _job(raw: DictConfig) -> None:
    try:
        config = validated(raw)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            config.output_dir = HydraConfig.get().runtime.output_dir
        run(config)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_code)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"error: {error}")


def main() -> None:
    # From Python 3.14 on, argparse checks help texts and rejects the lazy one that Hydra 1.3 passes.
    checks_help = hasattr(argparse.ArgumentParser, "_check_help")
    with mock.patch.object(argparse.ArgumentParser, "_check_help") if checks_help else nullcontext():
        hydra.main(str(shipped_folder("configs")), "train", version_base="1.3")(_job)()
