import pytest
from scipy import stats

from amnn.methods.comparison import Sample, best_line, lead_over, mean_of, weighted_sum


def sample(name, cost, *losses):
    return Sample(name, [cost] * len(losses), losses)


RIVALS = [
    sample("small", 1, 9.9, 10, 10.1),
    sample("above the line", 2, 8, 8, 8),
    sample("large", 3, 3.9, 4, 4.1),
    sample("wasteful", 5, 4.5, 4.5, 4.5),
]


def test_an_interval_is_students():
    assert mean_of([1, 2, 3]) == pytest.approx((2, 4.303 / 3**0.5), rel=1e-4)
    assert mean_of([1]).margin is None and mean_of([1]).is_within_noise


def test_a_difference_has_welchs_interval():
    left, right = [5.0, 6.5, 5.2, 7.0], [1.0, 1.1, 1.3]
    low, high = stats.ttest_ind(left, right, equal_var=False).confidence_interval()
    assert weighted_sum([(1, left), (-1, right)]) == pytest.approx(((low + high) / 2, (high - low) / 2))


def test_a_lead_is_measured_from_the_line_through_the_best_rivals():
    assert [rival.name for rival in best_line(RIVALS)] == ["small", "large"]
    clear = lead_over(RIVALS, sample("mine", 2.5, 4.4, 4.5, 4.6))
    assert (clear.line, clear.gain.mean) == pytest.approx((5.5, 1)) and clear.ends == ("small", "large")
    assert not clear.gain.is_within_noise
    assert lead_over(RIVALS, sample("mine", 2.5, 3.5, 4.5, 5.5)).gain.is_within_noise


def test_seeds_that_lie_along_the_line_add_no_noise():
    rivals = [sample("small", 1, 10, 10), sample("large", 3, 4, 4)]
    assert lead_over(rivals, Sample("mine", [1.5, 2.5], [7.5, 4.5])).gain == pytest.approx((1, 0))


def test_beyond_the_rivals():
    assert lead_over(RIVALS, sample("cheapest", 0.5, 20, 21)) is None
    costliest = lead_over(RIVALS, sample("costliest", 9, 4.9, 5.1))
    assert costliest.ends == ("large",) and costliest.gain.mean == pytest.approx(-1)
