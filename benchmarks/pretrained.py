"""A pretrained ViT and a language model under real multipliers, as swapped in and adapted. Needs transformers."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import nn

import amnn

Task = tuple[nn.Module, list[Any], Callable[[nn.Module], float]]  # with batches to calibrate on, and a metric

_WINDOW = 512  # tokens


def _vit(options: argparse.Namespace) -> Task:
    """The folder holds one image a class, in the order of the labels. Calibration takes images that are not scored."""
    name, files = "google/vit-base-patch16-224", sorted(options.data.glob("*.JPEG"))
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))

    def batch(labels: torch.Tensor) -> Any:
        return prepare([Image.open(files[label]).convert("RGB") for label in labels], return_tensors="pt")

    scored = [(batch(labels).to(options.device), labels) for labels in order[: options.count].split(10)]

    def accuracy(model: nn.Module) -> float:
        return 100 * sum(int((model(**x).logits.argmax(1).cpu() == y).sum()) for x, y in scored) / options.count

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, [batch(labels) for labels in order[-16:].split(8)], accuracy


def _language_model(options: argparse.Namespace) -> Task:
    """The folder holds WikiText-2's valid.txt and test.txt."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)

    def windows(file: str, count: int) -> list[torch.Tensor]:
        text = (options.data / file).read_text(encoding="utf-8")[: 8 * count]
        return list(tokenizer(text, return_tensors="pt").input_ids[:, :count].to(options.device).split(_WINDOW, 1))

    def perplexity(model: nn.Module) -> float:
        losses = [float(model(ids, labels=ids).loss) for ids in windows("test.txt", options.count)]
        return math.exp(sum(losses) / len(losses))

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, windows("valid.txt", 2 * _WINDOW), perplexity


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("task", choices=["vit", "language"])
    parser.add_argument("data", type=Path)
    parser.add_argument("count", type=int, help="of the images or tokens that are scored")
    parser.add_argument("multipliers", type=Path, nargs="*", help="files of signed multipliers")
    parser.add_argument("--ranges", default="token")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    model, batches, metric = (_vit if options.task == "vit" else _language_model)(options)
    layers: Any = {"kinds": "all"} if options.task == "vit" else {"kinds": "linear", "skip": "lm_head"}
    with torch.no_grad():
        print(f"float: {metric(model.to(options.device).eval()):.2f}", flush=True)
        amnn.convert(model, amnn.multipliers.exact(8, True), quant=amnn.QuantConfig(ranges=options.ranges), **layers)
        amnn.calibrate(model, batches)
        share = amnn.report(model, batches[0]).approximate_share
        print(f"exact 8-bit in {share:.1%} of the products: {metric(model):.2f}", flush=True)
    for file in options.multipliers:
        scores = amnn.screen(model, {file.stem: amnn.Multiplier.load(file)}, batches, metric, method="minmax")[
            file.stem
        ]
        print(f"{file.stem}: {scores.swapped:.2f} as swapped in, {scores.adapted:.2f} adapted", flush=True)


if __name__ == "__main__":
    main()
