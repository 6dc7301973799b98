"""Programs whose states commit 444894a saved in fixtures/states_v2.pt. Today's defaults convert them differently."""

import torch
from torch import nn
from torch.nn import functional as F

import amnn
from amnn.multipliers import inverting, truncated


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.qkv, self.out = nn.Conv1d(5, 5, 1), nn.Linear(8, 24), nn.Linear(8, 8)
        self.block = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        q, k, v = F.linear(self.conv(x), self.qkv.weight).chunk(3, -1)
        x = self.out((q @ k.mT + torch.full((5, 5), -1e9).triu(1)).softmax(-1) @ v)
        return self.block(x, x, x)[0]


def cases():
    x = torch.linspace(-9, 9, 3 * 5 * 8).view(3, 5, 8).sin()
    token, fitted = amnn.QuantConfig(ranges="token"), amnn.QuantConfig(scheme=(None, "table"), ranges="learned")
    return {
        "defaults": (Attention, lambda: {"multiplier": truncated(4, 1)}, x),
        "all kinds": (Attention, lambda: {"multiplier": truncated(4, 1), "kinds": "all"}, x),
        "token ranges": (Attention, lambda: {"multiplier": truncated(4, 1), "kinds": "all", "quant": token}, x),
        "table scheme": (Attention, lambda: {"multiplier": inverting(), "kinds": "all", "quant": fitted}, x),
        "uniform grid": (Attention, lambda: {"multiplier": amnn.LearnedMultiplier(inverting())}, x),
    }
