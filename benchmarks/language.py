"""This module times the forward pass of a Llama of SmolLM2-135M's shape in bf16, and its attention's memory."""

import copy
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch

import amnn
from amnn.multipliers import truncated

from .measure import Report, peak_megabytes, require, times_in_turns

_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


@torch.enable_grad()
def _both_passes(attention: Callable[..., torch.Tensor], x: torch.Tensor) -> None:
    x = x.detach().requires_grad_()
    attention(x, x, x).sum().backward()


@torch.no_grad()
def run(report: Report, options: Namespace) -> None:
    import transformers  # only this suite needs it

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHAPE)).to("cuda", torch.bfloat16).eval()
    tokens = torch.randint(_SHAPE["vocab_size"], (8, 1024), device="cuda")
    multiplier = truncated(8, 4)
    converted = amnn.convert(copy.deepcopy(model), multiplier)
    amnn.calibrate(converted, tokens[:1, :256], method="minmax")
    require(converted(tokens).logits.isfinite().all(), "the language model's scores")
    report.add("8 x 1,024 tokens", times_in_turns(partial(model, tokens), partial(converted, tokens)))

    attention = partial(amnn.functional.scaled_dot_product_attention, is_causal=True, multiplier=multiplier)
    for length in (1024, 2048, 4096, 8192):
        x = torch.randn(8, 9, length, 64, device="cuda", dtype=torch.bfloat16)
        peaks = {"forward MB": peak_megabytes(partial(attention, x, x, x))}
        peaks["both passes MB"] = peak_megabytes(partial(_both_passes, attention, x))
        report.add(f"attention, 8 x {length} tokens", peaks)
