"""Pretrained models under real multipliers, as swapped in and adapted. Needs timm and transformers."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from PIL import Image
from torch import nn

import amnn
from amnn.training.step import logits

Task = tuple[nn.Module, list[Any], Callable[[nn.Module], float]]  # with batches to calibrate on, and a metric

_WINDOW = 512  # tokens


def _classifier(
    model: nn.Module, prepare: Callable[[Any], Any], calibrated_on: int, options: argparse.Namespace
) -> Task:
    """The folder holds one image a class, in the order of the labels. Calibration takes images that are not scored."""
    files = sorted(options.data.glob("*.JPEG"))
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))
    if options.count > len(files) - calibrated_on:
        raise SystemExit(f"at most {len(files) - calibrated_on} images can be scored")

    def batch(labels: torch.Tensor) -> torch.Tensor:
        return torch.stack([prepare(Image.open(files[label]).convert("RGB")) for label in labels]).to(options.device)

    scored = [(batch(labels), labels) for labels in order[: options.count].split(10)]

    def accuracy(model: nn.Module) -> float:
        return 100 * sum(int((logits(model(x)).argmax(1).cpu() == y).sum()) for x, y in scored) / options.count

    return model, [batch(labels) for labels in order[-calibrated_on:].split(8)], accuracy


def _vit(options: argparse.Namespace) -> Task:
    name = "google/vit-base-patch16-224"
    prepare = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return _classifier(model, lambda image: prepare(image, return_tensors="pt").pixel_values[0], 16, options)


def _resnet(options: argparse.Namespace) -> Task:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return _classifier(model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)), 64, options)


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
    parser.add_argument("task", choices=["resnet", "vit", "language"])
    parser.add_argument("data", type=Path)
    parser.add_argument("count", type=int, help="of the images or tokens that are scored")
    parser.add_argument("multipliers", type=Path, nargs="*", help="files; signed ones for the transformers")
    parser.add_argument("--compensate", action="store_true", help="the option of amnn.adapt")
    parser.add_argument("--ranges", help="by default token for the transformers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    model, batches, metric = {"resnet": _resnet, "vit": _vit, "language": _language_model}[options.task](options)
    signed = options.task != "resnet"
    quant = amnn.QuantConfig(ranges=options.ranges or ("token" if signed else "moving"))
    layers: Any = {"kinds": "linear", "skip": "lm_head"} if options.task == "language" else {"kinds": "all"}
    with torch.no_grad():
        print(f"float: {metric(model.to(options.device).eval()):.2f}", flush=True)
        amnn.convert(model, amnn.multipliers.exact(8, signed), quant=quant, **layers)
        amnn.calibrate(model, batches)
        share = amnn.report(model, batches[0]).approximate_share
        print(f"exact 8-bit in {share:.1%} of the products: {metric(model):.2f}", flush=True)
    for file in options.multipliers:
        own: Any = {"method": "minmax" if signed else "percentile", "compensate": options.compensate}
        (scores,) = amnn.screen(model, {file.stem: amnn.Multiplier.load(file)}, batches, metric, **own).values()
        print(f"{file.stem}: {scores.swapped:.2f} as swapped in, {scores.adapted:.2f} adapted", flush=True)


if __name__ == "__main__":
    main()
