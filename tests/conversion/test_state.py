"""A converted model as a torch module: copies, checkpoints and casts."""

import copy
import io
import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import amnn
from amnn.multipliers import exact, truncated
from tests.cases import small_model

X = torch.linspace(-2, 2, 2 * 3 * 8 * 8).view(2, 3, 8, 8).sin()


def converted(multiplier, **options):
    model = amnn.convert(small_model(), multiplier, **options)
    model(X)
    return model.eval()


def saved(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("kind", [lambda m: m, amnn.LearnedMultiplier])
def test_copies_give_the_same_output_and_keep_sharing(kind):
    model = converted(kind(amnn.Multiplier(truncated(4, 3).table, output_bits=10)))
    fresh, assigned = (amnn.convert(small_model(), kind(exact(4))).eval() for _ in range(2))
    fresh.load_state_dict(saved(model))
    assigned.load_state_dict(saved(model), assign=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh, assigned):
        assert torch.equal(other(X), model(X))
        assert other[0].multiplier is other[6].multiplier is not model[0].multiplier
        assert other[0].multiplier.output_bits == 10


def test_stored_version_opens():
    stored = torch.load(Path(__file__).parents[1] / "fixtures" / "state_v1.pt", weights_only=True)
    model = amnn.convert(small_model(), amnn.LearnedMultiplier(exact(4)), overrides={"6": exact(4)}).eval()
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(X), stored["output"])


def test_float_checkpoint_loads_and_resets_calibration():
    source, model = small_model(), converted(amnn.LearnedMultiplier(truncated(4, 3)))
    model.load_state_dict(source.state_dict())
    assert torch.equal(model[0].weight, source[0].weight)
    assert torch.equal(model[0].multiplier.table, truncated(4, 3).table)
    with pytest.raises(ValueError, match="calibrate"):
        model(X)


def test_tables_that_do_not_fit_are_refused_and_nothing_is_lost():
    model = converted(exact(4))
    future, edited = saved(model), saved(converted(truncated(4, 3)))
    future["0.multiplier.format"][0] = 2
    for key in ("0", "3.0", "6"):
        edited[f"{key}.multiplier._table"][0, 0] = 256
    for state, message in [
        (saved(converted(truncated(4, 3), overrides={"6": truncated(4, 2)})), "one shared table.*share=False"),
        (saved(converted(exact(4, signed=True))), "signed"),
        (saved(converted(exact(5))), "bits"),
        (future, "upgrade amnn"),
        (edited, "entries have been changed"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state)
        assert torch.equal(model[0].multiplier.table, exact(4).table)


@pytest.mark.parametrize("cast", [lambda m: m.half(), lambda m: m.to(torch.bfloat16), lambda m: m.type(torch.float64)])
def test_casts_spare_tables_and_ranges(cast):
    model = converted(amnn.LearnedMultiplier(truncated()), overrides={"6": truncated()})
    before = {key: value for key, value in saved(model).items() if "multiplier" in key or "range" in key}
    after = cast(model).state_dict()
    torch.testing.assert_close({key: after[key] for key in before}, before, rtol=0, atol=0)


def test_tables_stay_float32_whatever_the_default_type():
    torch.set_default_dtype(torch.float64)
    try:
        for multiplier in (amnn.LearnedMultiplier(exact(4)), amnn.LearnedCircuit(4, budget=300)):
            amnn.AMLinear(4, 4, multiplier=multiplier)(torch.randn(2, 4)).sum().backward()
            assert all(parameter.grad.dtype == torch.float32 for parameter in multiplier.parameters())
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "multiplier",
    [truncated(), amnn.LearnedMultiplier(truncated(), keep_zeros=True), amnn.LearnedCircuit(8, budget=900)],
)
def test_weight_averaging_spares_tables_and_their_factors(multiplier):
    model = converted(multiplier)
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda a, b, _: 0.9 * a + 0.1 * b, use_buffers=True)
    for _ in range(20):
        average.update_parameters(model)
    own = average.module[0].multiplier
    assert torch.equal(own.table, multiplier.table) and torch.equal(own.format, multiplier.format)
    torch.testing.assert_close(
        own.for_kernels(X.device).planes, multiplier.for_kernels(X.device).planes, rtol=0, atol=0
    )


def test_tables_follow_the_model_to_another_device():
    model = amnn.convert(small_model(), amnn.LearnedMultiplier(exact(4)), overrides={"6": truncated()}).to("meta")
    tensors = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    state = [value for key, value in model.state_dict().items() if not key.endswith("_extra_state")]
    assert len(tensors) >= 6 and all(value.is_meta for value in [*tensors, *state])


@pytest.mark.parametrize("way", ["to_empty", "through meta", "assign"])
@pytest.mark.parametrize("learned", [False, True])
def test_a_model_from_the_meta_device_takes_float_weights(way, learned):
    def converted(layer):
        table, quant = amnn.multipliers.truncated(4, 2), amnn.QuantConfig(scheme=("affine", "table"), ranges="learned")
        return amnn.convert(layer, amnn.LearnedMultiplier(table, keep_zeros=True) if learned else table, quant=quant)

    source, x = torch.nn.Linear(4, 3), torch.randn(6, 4)
    state, model = source.state_dict(), converted(torch.nn.Linear(4, 3, device="meta"))
    model = model if way == "to_empty" else model.to("meta")
    with mock.patch("torch.empty_like", lambda x, **options: torch.full_like(x, 77, **options)):
        model = model if way == "assign" else model.to_empty(device="cpu")
        model.load_state_dict(state, assign=way == "assign")
    torch.testing.assert_close(model.state_dict(), converted(source).state_dict(), rtol=0, atol=0)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": amnn.QuantConfig(ranges="token")}, "ranges='token', but the model has ranges='moving'"),
        ({"quant": amnn.QuantConfig(scheme="offset")}, "scheme=.'offset'"),
        ({"quant": amnn.QuantConfig(granularity="tensor")}, "granularity='tensor'"),
        ({"quant": amnn.QuantConfig(skip_zeros=True)}, "skip_zeros=True"),
        ({"fold_bn": True}, "0: the state has fold_bn=True"),
        ({"skip": "6"}, "6 is exact in the state"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_the_state_of_another_conversion_is_refused_before_anything_changes(options, message, strict):
    model = converted(exact(4))
    before = model(X)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(saved(converted(exact(4), **options)), strict=strict)
    assert torch.equal(model(X), before)


def test_a_layer_on_its_own_checks_its_state():
    token = amnn.AMLinear(4, 4, multiplier=exact(4), quant=amnn.QuantConfig(ranges="token"))
    with pytest.raises(RuntimeError, match="ranges='token'"):
        amnn.AMLinear(4, 4, multiplier=exact(4)).load_state_dict(token.state_dict())


def test_a_state_keeps_its_netlist_and_name():
    drum = amnn.multipliers.drum(4, kept=2)
    model = converted(amnn.Multiplier(drum.table, output_bits=drum.output_bits))
    model.load_state_dict(saved(converted(drum)))
    assert model[6].multiplier.circuit_identity() == drum.circuit_identity() and model[6].multiplier.label == drum.label


@pytest.mark.parametrize("way", ["in place", "on copies", "by a mean"])
def test_a_fixed_table_survives_averages_of_state_dicts(way):
    model = converted(exact())
    average, now = copy.deepcopy(model), model.state_dict()
    kept = average.state_dict() if way == "in place" else saved(model)
    if way == "by a mean":
        kept = {key: (value / 3 + value / 3 + value / 3) for key, value in now.items()}
    for _ in range(0 if way == "by a mean" else 100):
        for key, value in kept.items():
            value.copy_(0.9999 * value + 0.0001 * now[key])
    if way != "in place":
        average.load_state_dict(kept)
    assert average[0].multiplier.identity() == exact().identity()
    torch.testing.assert_close(average(X), model(X), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "helper", [torch.nn.SyncBatchNorm.convert_sync_batchnorm, lambda m: torch.optim.swa_utils.update_bn([X], m) or m]
)
def test_a_folded_norm_survives_torchs_helpers(helper):
    plain = small_model()
    plain[1].running_var.fill_(9)
    model = amnn.convert(plain.eval(), exact(), fold_bn=True, quant=amnn.QuantConfig(momentum=0))
    amnn.calibrate(model, [X])
    before = model(X)
    assert torch.equal(helper(model).eval()(X), before)


def test_a_table_that_has_not_moved_is_named_when_it_is_frozen_or_exported(tmp_path):
    model = converted(amnn.LearnedMultiplier(exact(4)))
    for end in (amnn.freeze, lambda own: amnn.export(own, tmp_path)):
        with pytest.warns(UserWarning, match="has not moved.*param_groups"):
            end(copy.deepcopy(model))
    model[0].multiplier.entries.data[3, 3] += 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        amnn.freeze(model)
