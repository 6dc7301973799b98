import pytest

from amnn.hardware.search.rivals import Rivals, named
from amnn.multipliers import shifter, truncated


def test_names_give_the_families_members():
    assert named("truncated_8x8-6").multiplier().identity() == truncated(8, 6).identity()
    assert named("shifter_4x2+1_no_zero_step_2").multiplier().identity() == shifter((4, 2), False, 2, 1).identity()
    with pytest.raises(ValueError, match="'drum_4x4' is no name such as"):
        named("drum_4x4")


def test_the_best_rivals_on_both_sides_of_a_cost():
    """The cost here is the number of output bits, so an exact multiplier's is the sum of its widths."""
    rivals = Rivals(lambda multiplier: multiplier.output_bits + sum(multiplier.bits) / 100, lambda bits: None)
    assert next(rivals.within(7.5, "exact")).name == "exact 4x3"
    assert not next(rivals.within(4.5, "shifter", zero=False)).zero
    cheaper, costlier = rivals.bracket(4.5)
    assert (
        cheaper.name == "shifter 4x4" and rivals.cost(costlier) > 4.5 and rivals.noise(costlier) < rivals.noise(cheaper)
    )
    assert not list(rivals.within(1))
