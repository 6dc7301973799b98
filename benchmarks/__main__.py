import argparse
import json
import platform
from pathlib import Path

import torch

from . import cpu, language, layers, netlists, norms, steps
from .measure import Report

SUITES = {
    "cpu": cpu.run,
    "cpu-netlists": netlists.on_one_core,
    "netlists": netlists.on_gpu,
    "layers": layers.reference_layers,
    "shapes": layers.other_shapes,
    "tables": layers.real_tables,
    "steps": steps.reference_steps,
    "loops": steps.own_loops,
    "large-loops": steps.large_loops,
    "transformers": steps.transformer_steps,
    "formats": steps.format_steps,
    "language": language.run,
    "networks": steps.other_networks,
    "scaling": steps.scaling,
    "norms": norms.run,
    "small-norms": norms.run_small,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Checks results, then times them.")
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"from {', '.join(SUITES)}; default: all that can run"
    )
    parser.add_argument("--tables", type=Path, help="an .npz of 256 x 256 tables, for the suite `tables`")
    parser.add_argument("--plot", type=Path, help="draw that suite's times against rank into this image")
    parser.add_argument("--compile", action="store_true", help="also time steps under torch.compile")
    parser.add_argument("--json", type=Path, help="write every row to this file")
    options = parser.parse_args()
    gpu = torch.cuda.is_available()
    possible = [name for name in SUITES if name.startswith("cpu") or (gpu and (name != "tables" or options.tables))]
    impossible = set(options.suites) - set(possible)
    if impossible:
        parser.error(f"cannot run {', '.join(impossible)}; with this machine and these options: {', '.join(possible)}")

    print(f"{torch.cuda.get_device_name() if gpu else platform.machine()}, torch {torch.__version__}; times in ms")
    report = Report()
    for name in options.suites or possible:
        torch.manual_seed(0)
        report.start(name)
        SUITES[name](report, options)
        if options.json:
            options.json.write_text(json.dumps(report.rows, indent=1))


if __name__ == "__main__":
    main()
