"""This module is `amnn-lut`, which looks at multiplier files, converts them and costs them."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amnn.adders.adder import Adder
from amnn.circuits.yosys import TIME_LIMIT
from amnn.cli.console import plain_warnings
from amnn.cli.plots import error_map
from amnn.hardware.cost.models import cost
from amnn.hardware.unit.array import DATAFLOWS, Unit
from amnn.multipliers.files import NAMED_WRITERS, SUFFIXES
from amnn.multipliers.metrics import SAMPLES
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.wide import Mac

_KINDS = "multiplier", "mac", "adder"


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
    common.add_argument("--numbers", metavar="FORMAT[,FORMAT]", help="the hint numbers=, such as float8_e4m3fn")
    common.add_argument("--result", metavar="FORMAT", help="the hint result=, such as bfloat16")
    common.add_argument("--kind", choices=_KINDS, default=_KINDS[0], help="what FILE holds")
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
    costs.add_argument("--adder", type=Path, metavar="FILE", help="the unit's adder")
    costs.add_argument("--sum-bits", type=int, metavar="BITS", help="the width of the sum around that adder")
    costs.add_argument("--dataflow", choices=DATAFLOWS, default=Unit.dataflow, help="of the unit")
    costs.add_argument("--lanes", type=int, default=Unit.lanes, help="of the unit")
    costs.add_argument("--time-limit", type=float, default=TIME_LIMIT, metavar="SECONDS")
    return parser


def _info(circuit: Multiplier | Adder) -> None:
    metrics = circuit.metrics()
    errors = metrics.standard_errors or {}

    def shown(name: str, factor: int = 1, digits: int = 6) -> str:
        sign = "%" if factor == 100 else ""
        doubt = f" ± {factor * errors[name]:.2g}{sign}" if name in errors else ""
        return f"{factor * getattr(metrics, name):.{digits}g}{sign}{doubt}"

    rows: dict[str, Any] = {
        "MAE": shown("mae"),
        "NMED": shown("nmed", 100, 4),
        "WCE": f"at least {metrics.wce}" if errors else metrics.wce,
        "MSE": shown("mse"),
        "error rate": shown("error_rate", 100, 4),
        "MRE": shown("mre", 100, 4),
        "bias": shown("bias"),
    }
    if isinstance(circuit, Multiplier) and circuit.has_table:
        rows |= {"rank": metrics.rank, "int8 planes": circuit.factor_layout.planes or "too many for tensor cores"}
    if errors:
        rows["sampled inputs"] = f"{SAMPLES:,}; ± is one standard error"
    rows |= {f"published {name}": f"{value:g}" for name, value in getattr(circuit, "published", {}).items()}
    print("\n".join(f"  {name:<20}{value}" for name, value in rows.items()))


def _plot(multiplier: Multiplier, file: str) -> None:
    path = Path(file or f"{multiplier.name}.png")
    lowest = multiplier.table_format.x_lowest, multiplier.table_format.w_lowest
    error_map(multiplier.errors().numpy(), lowest, str(multiplier.name), path)
    print(f"wrote {path}")


def _loaded(options: argparse.Namespace) -> Multiplier | Adder:
    paths = [options.file, *options.others]
    hints = {name: getattr(options, name) for name in ("signed", "transpose", "top", "output")}
    hints |= {name: dict(getattr(options, name)) for name in ("parameters", "ties")}
    if options.kind == "multiplier":
        numbers = options.numbers.split(",") if "," in (options.numbers or "") else options.numbers
        return Multiplier.load(paths, **hints, bits=options.bits, numbers=numbers, result=options.result)
    if options.numbers or options.result or options.bits:
        raise ValueError(f"--numbers, --result and --bits are for a multiplier, not for --kind {options.kind}")
    return Mac.load(paths, **hints) if options.kind == "mac" else Adder.load(paths, **hints)


def _run(options: argparse.Namespace) -> None:
    circuit = _loaded(options)
    if isinstance(circuit, Adder):
        if options.command != "info" or options.plot is not None:
            raise ValueError("an adder has only its info; to cost it, give it to a multiplier's cost with --adder")
        print(f"{options.file}: an adder")
        return _info(circuit)
    print(f"{options.file}: {circuit.extra_repr()}")
    if options.command == "info":
        _info(circuit)
        if options.plot is not None:
            _plot(circuit, options.plot)
    elif options.command == "convert":
        circuit.save(options.out, format=options.format)
        print(f"wrote {options.out}")
    else:
        adder = None if options.adder is None else Adder.load(options.adder, bits=options.sum_bits)
        flow = {name: getattr(options, name) for name in ("liberty", "power", "time_limit")}
        print(cost(circuit, unit=Unit(options.lanes, options.dataflow), adder=adder, **flow))


@plain_warnings()
def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        _run(options)
    except (ValueError, OSError, ImportError) as error:
        message = re.sub(r"\b(signed|bits|top|parameters|ties|output|numbers|result)=", r"--\1=", str(error))
        sys.exit(f"error: {message.replace('a list of the design', 'with --with all the design')}")


if __name__ == "__main__":
    main()
