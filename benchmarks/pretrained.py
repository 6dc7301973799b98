"""This module scores pretrained models under amnn's defaults. It needs timm and transformers."""

import argparse
import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import nn

import amnn
from amnn.training.data.splits import shuffled
from amnn.training.datasets import from_npz
from amnn.training.loop import accuracy

_WINDOW = 512  # tokens
_CALIBRATION_BATCHES = 8
_IMAGES_PER_BATCH = 32


class Task(NamedTuple):
    model: nn.Module
    batches: list[Any]  # to calibrate on; the metric never sees them
    metric: Callable[[nn.Module], float]


def _images(options: argparse.Namespace) -> Task:
    """Returns a task whose metric is the accuracy in percent on the test images of an .npz."""
    data = from_npz(options.data, device=torch.device(options.device), validation=0.05, shift=0, flip=False)
    order = shuffled(data.train, _IMAGES_PER_BATCH, 0)[:_CALIBRATION_BATCHES]
    batches = [data.normalized(images) for images, _ in data.train.batches(order)]
    model = timm.create_model(options.model, pretrained=True)
    return Task(model, batches, lambda model: accuracy(model, data, data.test, 50))


def _language(options: argparse.Namespace) -> Task:
    """Returns a task whose metric is the perplexity on WikiText-2's test.txt. Calibration reads valid.txt."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)

    def windows(file: str, count: int) -> list[torch.Tensor]:
        text = (Path(options.data) / file).read_text(encoding="utf-8")[: 8 * count]
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, :count]
        return list(tokens.to(options.device).split(_WINDOW, 1))

    def perplexity(model: nn.Module) -> float:
        losses = [float(model(tokens, labels=tokens).loss) for tokens in windows("test.txt", options.tokens)]
        return math.exp(sum(losses) / len(losses))

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    return Task(model, windows("valid.txt", 2 * _WINDOW), perplexity)


TASKS = {"images": _images, "language": _language}


def add_task_options(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that the `TASKS` read."""
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("model", help="its name in timm or on Hugging Face")
    parser.add_argument("data", help="an .npz of images, or the folder of WikiText-2")
    parser.add_argument("--tokens", type=int, default=2 * _WINDOW, help="that are scored")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    add_task_options(parser)
    parser.add_argument("multipliers", type=Path, nargs="*", help="files to screen")
    parser.add_argument("--screen", action="store_true", help="also screen the two exact multipliers")
    parser.add_argument("--integer", action="store_true", help="also score the integer networks")
    options = parser.parse_args()
    model, batches, metric = TASKS[options.task](options)
    model = model.to(options.device).eval()
    print(f"float: {metric(model):.2f}", flush=True)

    exact = {"unsigned exact 8-bit": amnn.multipliers.exact(8), "signed exact 8-bit": amnn.multipliers.exact(8, True)}
    for name, multiplier in exact.items():
        converted = amnn.convert(copy.deepcopy(model), multiplier)
        amnn.calibrate(converted, batches)
        share = amnn.report(converted, batches[0]).approximate_share
        print(f"{name} in {share:.1%} of the products: {metric(converted):.2f}", flush=True)
        if options.integer:
            print(f"  in integers only: {metric(amnn.integerize(converted, batches[:2])):.2f}", flush=True)

    candidates = dict(exact) if options.screen else {}
    candidates |= {file.stem: amnn.Multiplier.load(file) for file in options.multipliers}
    for name, scores in amnn.screen(model, candidates, batches, metric).items() if candidates else ():
        print(f"{name}, screened: {scores.swapped:.2f} as swapped in, {scores.adapted:.2f} adapted", flush=True)


if __name__ == "__main__":
    main()
