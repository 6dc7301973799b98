import argparse

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model

from amnn.training import models
from amnn.training.folders.checkpoints import load_weights


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def zeroed(state):
    return {key: 0 * value for key, value in state.items()}


WRAPPERS = {
    "tutorial": lambda s: {"epoch": 1, "model_state_dict": s, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "compiled in parallel": lambda s: {"net": prefixed("module._orig_mod.", s)},
    "compiled in part": lambda s: {key.replace("features.", "features._orig_mod."): v for key, v in s.items()},
    "lightning": lambda s: {"state_dict": {**prefixed("model.", s), "loss.weight": torch.ones(3)}},
    "with an average": lambda s: {"state_dict_ema": zeroed(s), "state_dict": s},
    "with notes": lambda s: {"w": s, "best": np.float64(1), "all": np.arange(3), "args": argparse.Namespace(lr=1)},
}


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "safetensors"])
def test_weights_in_the_usual_wrappers(wrapper, tmp_path):
    state, model = models.small_cnn(1, 10, 4).state_dict(), models.small_cnn(1, 10, 4)
    path = tmp_path / f"w.{wrapper}"
    torch.save(WRAPPERS[wrapper](state), path) if wrapper in WRAPPERS else save_file(state, path)
    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_tied_weights_that_are_stored_once(tmp_path):
    saved, model = (torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, tmp_path / "w.safetensors")
    load_weights(model, tmp_path / "w.safetensors")
    assert torch.equal(model[1].weight, saved[1].weight)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda m: {"student": m.state_dict(), "teacher": m.state_dict()}, r"each of \['student.', 'teacher.']"),
        (lambda m: m, r"Sequential could run code.*model.state_dict"),
        (lambda m: {"net": dict(list(m.state_dict().items())[:-1])}, r"(?s)Missing key.*classifier.bias"),
        (lambda m: {**m.state_dict(), "extra.weight": torch.ones(1)}, "Unexpected key"),
    ],
)
def test_weights_that_are_refused(contents, message, tmp_path):
    torch.save(contents(model := models.small_cnn(1, 10, 4)), tmp_path / "w.pt")
    with pytest.raises(ValueError, match=message):
        load_weights(model, tmp_path / "w.pt")
