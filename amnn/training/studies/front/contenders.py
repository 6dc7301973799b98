"""This module says who competes in a front, and turns each contender into the configuration of a run."""

import copy
import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from omegaconf import OmegaConf

from amnn.hardware.search.rivals import FAMILIES, Rival, Rivals
from amnn.methods.hand_made import Survey
from amnn.training.config import Config, Front, Target

FLOAT_FOLDER = "float_model"

_PER_LAYER = "per layer"
_FILE_PREFIX = "file_"
_SEED_SUFFIX = re.compile(r"\.seed\d+$")
_FOLDER = re.compile(rf"({'|'.join(FAMILIES)})_\dx\d.*|(learned|hand-made)_.+_at_.+|{_FILE_PREFIX}.+|{FLOAT_FOLDER}")
_BUDGET_KEYS = {"energy": "energy_fj", "area": "unit_area_um2"}
_SEARCHED_SHARE = 0.99  # of a budget, since retraining moves the energy a little
_COST_ERROR = 0.04  # of a rival's cost before it has been retrained


@dataclass(frozen=True)
class Contender:
    """The settings in which the runs of a front differ. The folder's name says what kind of contender it is."""

    folder_name: str
    multiplier: Target
    layers: dict[str, Target] = field(default_factory=dict)
    budget: dict[str, float] = field(default_factory=dict)  # the key of `realize`, for a learned circuit

    @property
    def is_file(self) -> bool:
        """Whether it is one of the user's own multipliers."""
        return self.folder_name.startswith(_FILE_PREFIX)

    @property
    def kind(self) -> str:
        """A family, "yours", "learned", "learned per layer" or "hand-made per layer"."""
        if self.is_file:
            return "yours"
        if self.layers:
            return f"{'learned' if self.budget else 'hand-made'} {_PER_LAYER}"
        return "learned" if self.budget else self.folder_name.partition("_")[0]

    @property
    def name(self) -> str:
        """The name in results."""
        if self.is_file:
            return unquote(self.folder_name.removeprefix(_FILE_PREFIX))
        return re.sub(r" at [\d.]+", r"\g<0>%", self.folder_name.replace("_", " "))

    def run_config(self, config: Config, seed_number: int, float_weights: Path | None) -> Config:
        """Returns the configuration of one run. Without `float_weights` that run makes the float model."""
        run_config = Config(**{key.name: copy.deepcopy(getattr(config, key.name)) for key in fields(Config)})
        run_config.seed = config.seed + seed_number
        suffix = f".seed{run_config.seed}" if seed_number else ""
        run_config.output_dir = str(Path(config.output_dir) / f"{self.folder_name}{suffix}")
        run_config.multiplier = self.multiplier
        run_config.convert.layers = self.layers
        for key in (*_BUDGET_KEYS.values(), "area_um2"):
            setattr(run_config.realize, key, self.budget.get(key))
        run_config.realize.lane = True
        run_config.retrain.learn = "both" if self.budget else "weights"
        run_config.retrain.learn_overrides = False
        run_config.left_open = []
        run_config.hardware.verilog = True
        run_config.hardware.cost = True
        run_config.hardware.power = None
        run_config.hardware.baseline = None
        if float_weights is not None:
            run_config.model["weights"] = str(float_weights)
            run_config.pretrain.always = False
        return run_config


def run_folders(folder: Path) -> list[Path]:
    """Returns the folders of a front's runs."""
    return [path.parent for path in sorted(folder.glob("*/config.yaml")) if _FOLDER.fullmatch(path.parent.name)]


def stored_config(run_folder: Path) -> Any:
    """Returns the configuration with which a run began, as plain values."""
    return OmegaConf.to_container(OmegaConf.load(run_folder / "config.yaml"))


def of_earlier_run(run_folder: Path) -> Contender:
    """Returns the contender that a run belongs to."""
    stored = stored_config(run_folder)
    limits = {key: stored["realize"].get(key) for key in (*_BUDGET_KEYS.values(), "area_um2")}
    budget = {key: limit for key, limit in limits.items() if limit is not None}
    layers = stored["convert"].get("layers", {})
    return Contender(_SEED_SUFFIX.sub("", run_folder.name), stored["multiplier"], layers, budget)


def _target(rival: Rival) -> Target:
    return {"_target_": f"amnn.multipliers.{rival.family}", **rival.options}


def float_model() -> Contender:
    """Returns the stand-in whose run makes the float model."""
    return Contender(FLOAT_FOLDER, _target(Rival("exact", (8, 8))))


def of_rival(rival: Rival) -> Contender:
    """Returns a hand-made multiplier as a contender."""
    return Contender(rival.name.replace(" ", "_"), _target(rival))


def of_file(name: str, front_folder: Path) -> Contender:
    """Returns a user's multiplier as a contender. Its runs read the front's own copy, which the caller writes."""
    safe_name = quote(name, safe="+").replace(".", "%2E")
    copy_path = front_folder / "files" / f"{safe_name}.npz"
    return Contender(f"{_FILE_PREFIX}{safe_name}", {"_target_": "amnn.Multiplier.load", "path": str(copy_path)})


def of_families(rivals: Rivals, limit: float, count: int) -> Iterator[Contender]:
    """Yields the best members of each family within a cost. An exact multiplier is always among them."""
    yield of_rival(next(rivals.within(limit, "exact"), None) or rivals.cheapest("exact"))
    for family in FAMILIES:
        yield from map(of_rival, islice(rivals.within(limit, family, zero=True), count))
    yield from map(of_rival, islice(rivals.within(limit, "shifter", zero=False), count))


def on_both_sides(rivals: Rivals, cost: float) -> Iterator[Contender]:
    """Yields the rivals between which the line through the best ones is likely to pass this cost."""
    for factor in (1 - _COST_ERROR, 1 + _COST_ERROR):
        yield from map(of_rival, rivals.bracket(factor * cost))


def _starts(survey: Survey, share: float) -> Iterator[Rival]:
    """Yields the best rival within the budget, and then the best ones of other widths near it, the nearest first."""
    best = survey.best_within(share)
    yield best
    limit = share * survey.baseline
    others = [rival for rival in survey.rivals.best_around(limit) if rival.bits != best.bits]
    yield from sorted(others, key=lambda rival: abs(survey.rivals.cost(rival) - limit))


def _search_budget(survey: Survey, share: float) -> dict[str, float]:
    return {_BUDGET_KEYS[survey.costs.goal]: _SEARCHED_SHARE * share * survey.baseline}


def _at_budget(survey: Survey, share: float) -> str:
    return f"at_{100 * share:g}_{survey.costs.goal}"


def for_budget(survey: Survey, share: float, front: Front) -> Iterator[Contender]:
    """Yields a budget's contenders, with the slow ones first. A budget that nothing meets gives a ValueError."""
    best = survey.best_within(share)
    for start in islice(_starts(survey, share), front.starts):
        folder_name = f"learned_from_{of_rival(start).folder_name}_{_at_budget(survey, share)}"
        yield Contender(folder_name, _target(start), budget=_search_budget(survey, share))
    yield of_rival(best)
    yield from of_families(survey.rivals, share * survey.baseline, front.rivals)


def for_each_layer(survey: Survey, share: float, front: Front) -> Iterator[Contender]:
    """Yields the contenders with a circuit for each layer, as `for_budget` yields the others."""
    best = survey.best_within(share)
    layers = {glob.escape(layer): _target(rival) for layer, rival in survey.for_each_layer(share).items()}
    if front.starts:
        yield Contender(
            f"learned_per_layer_{_at_budget(survey, share)}", _target(best), layers, _search_budget(survey, share)
        )
    yield Contender(f"hand-made_per_layer_{_at_budget(survey, share)}", _target(best), layers)
    yield from of_families(survey.rivals, share * survey.baseline, 0)
