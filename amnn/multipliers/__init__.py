"""Multipliers: tables, families, learned tables, error metrics and files."""

from .families import exact, truncated
from .learned import LearnedMultiplier
from .metrics import Metrics
from .multiplier import Multiplier

__all__ = ["LearnedMultiplier", "Metrics", "Multiplier", "exact", "truncated"]
