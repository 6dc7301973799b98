"""This module is `amnn-lut`, which looks at multiplier files, converts them and costs them."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from amnn.circuits.yosys import TIME_LIMIT
from amnn.cli.console import plain_warnings
from amnn.cli.plots import error_map
from amnn.hardware.cost.models import cost
from amnn.hardware.unit.array import DATAFLOWS, Unit
from amnn.multipliers.files import NAMED_WRITERS, SUFFIXES
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.tables import operand_codes


def _pair(kind: Any) -> Any:
    def pair(text: str) -> Any:
        values = [kind(part) for part in text.lower().replace("x", ",").split(",")]
        return values[0] if len(values) == 1 else values

    return pair


def _boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(text)
    return text == "true"


def _settings(text: str) -> list[tuple[str, int]]:
    return [(name.strip(), int(value, 0)) for name, value in (part.split("=") for part in text.split(","))]


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("file", type=Path, help=f"one of {' '.join(SUFFIXES)}")
    common.add_argument(
        "--signed", type=_pair(_boolean), nargs="?", const=True, metavar="false|false,true", help="the hint signed="
    )
    common.add_argument("--unsigned", dest="signed", action="store_const", const=False, help="the hint signed=False")
    common.add_argument("--bits", type=_pair(int), metavar="8|8,4", help="the hint bits=")
    common.add_argument("--transpose", action="store_true", help="swap the operands")
    common.add_argument(
        "--with", dest="others", type=Path, action="append", default=[], metavar="FILE", help="more Verilog"
    )
    common.add_argument("--top", metavar="MODULE", help="the hint top=")
    for name, example in (("parameters", "N=6"), ("ties", "mode=1")):
        options: Any = {"type": _settings, "action": "extend", "default": [], "metavar": f"{example},..."}
        common.add_argument(f"--{name}", **options, help=f"the hint {name}=")
    common.add_argument("--output", metavar="NAME", help="the hint output=")
    parser = argparse.ArgumentParser(prog="amnn-lut", description="Looks at, converts and costs multiplier files.")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", parents=[common], help="error metrics and rank")
    info.add_argument(
        "--plot", nargs="?", const="", metavar="IMAGE", help="write a heat map of the error; default: FILE's name, .png"
    )
    convert = commands.add_parser("convert", parents=[common], help="write in the format that OUT's suffix names")
    convert.add_argument("out", type=Path)
    convert.add_argument("--format", choices=list(NAMED_WRITERS), help="for .txt")
    costs = commands.add_parser("cost", parents=[common], help="estimate area, delay and energy")
    costs.add_argument("--liberty", type=Path, action="append", help="a cell library; repeat it for each of its files")
    costs.add_argument("--power", type=Path, metavar="CSV", help="your own figures by name, which replace the estimate")
    costs.add_argument("--dataflow", choices=DATAFLOWS, default=Unit.dataflow, help="of the unit")
    costs.add_argument("--lanes", type=int, default=Unit.lanes, help="of the unit")
    costs.add_argument("--time-limit", type=float, default=TIME_LIMIT, metavar="SECONDS")
    return parser


def _info(multiplier: Multiplier, plot: str | None) -> None:
    m = multiplier.metrics()
    rows = {
        "MAE": f"{m.mae:.6g}",
        "NMED": f"{100 * m.nmed:.4g}%",
        "WCE": m.wce,
        "MSE": f"{m.mse:.6g}",
        "error rate": f"{100 * m.error_rate:.4g}%",
        "MRE": f"{100 * m.mre:.4g}%",
        "bias": f"{m.bias:.6g}",
        "rank": m.rank,
        "int8 planes": multiplier.factor_layout.planes or "too many for tensor cores",
        **{f"published {name}": f"{value:g}" for name, value in multiplier.published.items()},
    }
    print("\n".join(f"  {name:<20}{value}" for name, value in rows.items()))
    if plot is not None:
        x, w = operand_codes(multiplier.bits, multiplier.signed)
        path = Path(plot or f"{multiplier.name}.png")
        error_map(
            (multiplier.table - torch.mul(x, w)).numpy(), (int(x[0, 0]), int(w[0, 0])), str(multiplier.name), path
        )
        print(f"wrote {path}")


@plain_warnings()
def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        hints = {name: getattr(options, name) for name in ("signed", "bits", "transpose", "top", "output")}
        hints |= {name: dict(getattr(options, name)) for name in ("parameters", "ties")}
        multiplier = Multiplier.load([options.file, *options.others], **hints)
        print(f"{options.file}: {multiplier.extra_repr()}")
        if options.command == "info":
            _info(multiplier, options.plot)
        elif options.command == "convert":
            multiplier.save(options.out, format=options.format)
            print(f"wrote {options.out}")
        else:
            unit = Unit(options.lanes, options.dataflow)
            print(
                cost(multiplier, unit=unit, liberty=options.liberty, power=options.power, time_limit=options.time_limit)
            )
    except (ValueError, OSError, ImportError) as error:
        message = re.sub(r"\b(signed|bits|top|parameters|ties|output)=", r"--\1=", str(error))
        sys.exit(f"error: {message.replace('a list of the design', 'with --with all the design')}")


if __name__ == "__main__":
    main()
