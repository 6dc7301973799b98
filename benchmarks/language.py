"""This module times the forward pass of a Llama of SmolLM2-135M's shape in bf16, and its attention's memory."""

import copy
from argparse import Namespace
from functools import partial

import torch

import amnn
from amnn.multipliers import truncated

from .measure import Report, milliseconds, require

_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


@torch.no_grad()
def run(report: Report, options: Namespace) -> None:
    import transformers  # only this suite needs it

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHAPE)).to("cuda", torch.bfloat16).eval()
    tokens = torch.randint(_SHAPE["vocab_size"], (8, 1024), device="cuda")
    multiplier = truncated(8, 4)
    converted = amnn.convert(copy.deepcopy(model), multiplier)
    amnn.calibrate(converted, tokens[:1, :256], method="minmax")
    require(converted(tokens).logits.isfinite().all(), "the language model's scores")
    float_time, own_time = (milliseconds(partial(each, tokens), budget=0.5) for each in (model, converted))
    report.add("8 x 1,024 tokens", {"float": float_time, "amnn": own_time, "over float": own_time / float_time})

    attention = partial(amnn.functional.scaled_dot_product_attention, is_causal=True, multiplier=multiplier)
    for length in (1024, 2048, 4096, 8192):
        x = torch.randn(8, 9, length, 64, device="cuda", dtype=torch.bfloat16)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        attention(x, x, x)
        report.add(f"attention, 8 x {length} tokens", {"peak MB": (torch.cuda.max_memory_allocated() - before) / 2**20})
