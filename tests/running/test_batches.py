import pytest
import torch
from torch import nn

import amnn
from amnn.multipliers import exact

LEFT, RIGHT, LABELS = torch.linspace(-1, 1, 32).view(8, 4), torch.linspace(0, 5, 32).view(8, 4), torch.arange(8)


class Stereo(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, left, right):
        return self.left(left) - self.right(right)


class OfList(Stereo):
    def forward(self, images):
        assert isinstance(images, list)
        return super().forward(*images)


class OfMapping(Stereo):
    def forward(self, batch):
        return super().forward(batch["a"], batch["b"])


@pytest.mark.parametrize(
    "kind, batch, forward",
    [
        (Stereo, ((LEFT, RIGHT), LABELS), None),
        (Stereo, [[LEFT, RIGHT], LABELS], None),
        (Stereo, {"right": RIGHT, "left": LEFT}, None),
        (Stereo, ({"right": RIGHT, "left": LEFT}, LABELS), None),
        (Stereo, (LABELS, RIGHT, LEFT), lambda model, batch: model(batch[2], batch[1])),
        (OfList, [LEFT[None], RIGHT[None]], None),
        (OfList, ((LEFT[None], RIGHT[None]), [{"boxes": LEFT}]), None),
        (OfMapping, {"a": LEFT, "b": RIGHT, "label": LABELS}, None),
    ],
)
def test_every_function_takes_every_form(kind, batch, forward, tmp_path):
    model = amnn.convert(kind(), exact())
    amnn.calibrate(model, [batch, batch], forward=forward)
    assert [layer.activation_range.bounds.tolist() for layer in (model.left, model.right)] == [[-1, 1], [0, 5]]
    amnn.adapt(model, [batch], forward=forward)
    assert model.right.correction is not None
    assert amnn.report(model, batch, forward=forward).approximate_products == 128
    assert amnn.export(model, tmp_path, batch, forward=forward).exists()
    scores = amnn.screen(model, {"narrow": exact(3)}, [batch], lambda m: m.left.multiplier.bits[0], forward=forward)
    assert scores["narrow"].adapted == 3


def test_a_pair_is_an_input_and_a_label():
    layer = amnn.convert(nn.Linear(4, 2), exact())
    amnn.calibrate(layer, [(LEFT[None], RIGHT[None])])
    assert layer.activation_range.bounds.tolist() == [-1, 1]
    assert amnn.report(layer, (LEFT, LABELS)).approximate_products == 64


@pytest.mark.parametrize(
    "batch, shown", [((LEFT, LABELS), r"float32\[8, 4\]"), ({"x": LEFT}, "{'x': float32"), ("text", "str")]
)
def test_a_refused_batch_is_shown(batch, shown):
    with pytest.raises(TypeError, match=f"(?s){shown}.*forward="):
        amnn.calibrate(amnn.convert(Stereo(), exact()), [batch])


@pytest.mark.parametrize("kind, gates", [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_report_counts_recurrent_layers(kind, gates, device):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head, self.pair = kind(4, 6), nn.Linear(6, 2), nn.Bilinear(2, 2, 3)

        def forward(self, x):
            return self.pair(y := self.head(self.cell(x)[0]), y)

    with pytest.warns(UserWarning, match="stay exact"):
        model = amnn.convert(Recurrent().to(device), exact(), kinds="all")
    amnn.calibrate(model, LEFT[None])
    assert amnn.report(model, LEFT[None]).exact == {"cell": 8 * gates * 6 * (4 + 6), "pair": 8 * 12}
