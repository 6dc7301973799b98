"""Stored files with number formats, netlists and adders."""

import pytest
import torch

import amnn
from amnn.deploy.replay import checking_export
from tests.release import arithmetic_models
from tests.training.runs import ROOT

FIXTURES = ROOT / "tests/fixtures/arithmetic_v1"


@pytest.fixture
def stored():
    return torch.load(FIXTURES / "pickled.pt", weights_only=False)


def test_a_pickled_model_and_its_export(stored):
    with checking_export(stored["pickled"], FIXTURES / "export"):
        torch.testing.assert_close(stored["pickled"](stored["input"]), stored["output"])


def test_a_state_and_a_saved_model(stored):
    by_hand = arithmetic_models.converted(arithmetic_models.float_model())
    by_hand.load_state_dict(stored["state"])
    by_file = amnn.load(arithmetic_models.float_model(), FIXTURES / "model.safetensors")
    for model in (by_hand, by_file):
        torch.testing.assert_close(model[:4](stored["input"]), stored["before the mac"])
        torch.testing.assert_close(model(stored["input"]), stored["output"])


def test_an_integer_model(stored):
    assert "threshold" in [step.kind for step in stored["integer"].steps]
    assert torch.equal(stored["integer"](stored["input"]), stored["integer output"])


@pytest.mark.parametrize("suffix", [".npz", ".v"])
def test_multipliers(suffix):
    floats = amnn.Multiplier.load(FIXTURES / f"floats{suffix}")
    assert floats.values[0b0011, 0b1111] == 1.5 * -6
    assert floats.is_exact()
    wide = amnn.Multiplier.load(FIXTURES / f"wide{suffix}")
    assert (wide.bits, wide.metrics().wce) == ((9, 3), 1 + 2 * 2)
