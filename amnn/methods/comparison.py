"""This module compares circuits over several seeds, with confidence intervals of 95%."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy.special import stdtrit

from amnn.hardware.search.hulls import lower_hull

_QUANTILE = 0.975


class Estimate(NamedTuple):
    """A mean, and half of its confidence interval. One seed gives no interval."""

    mean: float
    margin: float | None

    @property
    def is_within_noise(self) -> bool:
        """Whether the interval has 0 in it, or is unknown."""
        return self.margin is None or abs(self.mean) <= self.margin


def weighted_sum(terms: Sequence[tuple[float, Sequence[float]]]) -> Estimate:
    """Returns the sum of the means of independent samples, each times its weight, with Welch's interval."""
    mean = sum(weight * fmean(values) for weight, values in terms)
    if any(len(values) < 2 for _, values in terms):
        return Estimate(mean, None)
    variances = [weight**2 * variance(values) / len(values) for weight, values in terms]
    if not any(variances):
        return Estimate(mean, 0.0)
    spread = sum(part**2 / (len(values) - 1) for part, (_, values) in zip(variances, terms, strict=True))
    degrees_of_freedom = sum(variances) ** 2 / spread
    return Estimate(mean, float(stdtrit(degrees_of_freedom, _QUANTILE)) * math.sqrt(sum(variances)))


def mean_of(values: Sequence[float]) -> Estimate:
    """Returns the mean with Student's interval."""
    return weighted_sum([(1.0, values)])


class Sample(NamedTuple):
    """One circuit's cost and loss for each seed."""

    name: str
    costs: Sequence[float]
    losses: Sequence[float]

    @property
    def point(self) -> tuple[float, float]:
        """The mean cost and the mean loss."""
        return fmean(self.costs), fmean(self.losses)


def best_line(rivals: Sequence[Sample]) -> list[Sample]:
    """Returns the rivals that the line through the best ones joins, cheapest first."""
    return lower_hull(rivals, lambda rival: rival.point)


class Lead(NamedTuple):
    """How far a circuit's loss lies below the line through the best rivals, at the circuit's own cost."""

    gain: Estimate
    line: float  # the loss on that line
    ends: tuple[str, ...]  # one rival, if no costlier one is any better


def lead_over(rivals: Sequence[Sample], sample: Sample) -> Lead | None:
    """Returns the sample's lead, or None if it is cheaper than every rival."""
    line = best_line(rivals)
    cost, loss = sample.point
    cheaper = bisect_right(line, cost, key=lambda rival: rival.point[0])
    if not cheaper:
        return None
    ends = line[cheaper - 1 : cheaper + 1]
    slope = 0.0
    weights = [1.0]
    if len(ends) == 2:
        (left_cost, left_loss), (right_cost, right_loss) = (end.point for end in ends)
        slope = (right_loss - left_loss) / (right_cost - left_cost)
        along = (cost - left_cost) / (right_cost - left_cost)
        weights = [1 - along, along]

    def at_equal_cost(other: Sample) -> list[float]:
        """Moves each seed's result along the line, so that the spread of the costs counts too."""
        return [
            its_loss - slope * (its_cost - cost) for its_cost, its_loss in zip(other.costs, other.losses, strict=True)
        ]

    gain = weighted_sum([(-1.0, at_equal_cost(sample)), *zip(weights, map(at_equal_cost, ends), strict=True)])
    return Lead(gain, loss + gain.mean, tuple(end.name for end in ends))
