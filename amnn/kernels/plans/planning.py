"""This module chooses the kind of plan for a layer."""

from functools import lru_cache
from typing import Any

from amnn.kernels import reference
from amnn.kernels.plans.level_plan import LevelPlan
from amnn.kernels.plans.native_level_plan import NativeLevelPlan
from amnn.kernels.plans.native_plan import NativePlan
from amnn.kernels.plans.plan import Plan, Shapes


@lru_cache(maxsize=4096)
def plan_for(shapes: Shapes, backend: Any) -> Plan:
    """Returns the plan, which layers of the same shapes and settings share."""
    has_levels = shapes.settings.has_levels
    if backend is reference or not shapes.settings.has_kernels:
        return LevelPlan(shapes, reference) if has_levels else Plan(shapes, reference)
    return NativeLevelPlan(shapes, backend) if has_levels else NativePlan(shapes, backend)
