"""This module runs a front: it makes the float model, lets the contenders train, and writes the standings."""

import copy
import multiprocessing
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from io import StringIO
from pathlib import Path

import torch

from amnn.cli.console import plain_warnings
from amnn.hardware.cost.models import estimator_for
from amnn.hardware.search import rivals
from amnn.hardware.search.realizing import NoCircuit
from amnn.methods.hand_made import Survey
from amnn.methods.unit_costs import UnitCosts, unit_costs
from amnn.multipliers.files.folders import load_all
from amnn.multipliers.multiplier import Multiplier
from amnn.storage.staging import remove_files
from amnn.training import setup
from amnn.training.config import Config, FrontConfig, build
from amnn.training.folders.folder import checkpoint_to_resume, differences, locked, remove_results, use_kept_inputs
from amnn.training.run import run, run_in_float
from amnn.training.studies.front import contenders
from amnn.training.studies.front.contenders import Contender
from amnn.training.studies.front.standings import RESULT_FILES, Result, Run, Standings, run_of, stored_entries


def _checked_costs(config: FrontConfig) -> UnitCosts:
    """Returns the measure of cost, after refusing all that is wrong with the configuration."""
    options = config.front
    budgets = [*options.budgets, *options.per_layer]
    if not (budgets or options.files or options.named or config.resume):
        raise ValueError("pass front.budgets, such as [0.15,0.2], or your own multipliers as front.files")
    if not all(0 < budget <= 1 for budget in budgets):
        raise ValueError(f"a front's budgets are shares of what exact 8x8 takes, such as [0.15,0.2], not {budgets}")
    if min(options.rivals, options.starts) < 0 or min(options.seeds, options.jobs) < 1:
        raise ValueError("front.seeds and front.jobs must be at least 1, and front.rivals and front.starts at least 0")
    for name in options.named:
        rivals.named(name).multiplier()
    if not setup.uses_table_scheme(config):
        raise ValueError("amnn-front needs the table scheme; leave quant and convert.gradient as they are")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("amnn-front runs without torchrun; front.jobs trains several contenders at a time")
    estimator = estimator_for(config.hardware.built_unit(), config.hardware.liberty)
    estimator.check_has_energy()
    return unit_costs(options.goal, estimator)


def _users_multipliers(config: FrontConfig) -> dict[str, Multiplier]:
    multipliers: dict[str, Multiplier] = {}
    for path in config.front.files:
        for name, multiplier in load_all(Path(path), [Path(config.output_dir).resolve()]).items():
            if multipliers.setdefault(name, multiplier).circuit_identity() != multiplier.circuit_identity():
                raise ValueError(f"front.files has two different multipliers named {name}; rename one")
            try:
                multiplier.check_columns()
            except ValueError as error:
                raise ValueError(f"{name} cannot compete: {error}") from error
    return multipliers


def _copy_files(multipliers: dict[str, Multiplier], config: FrontConfig) -> Iterator[Contender]:
    """Yields the user's multipliers as contenders, and copies each into the front's folder."""
    for name, multiplier in multipliers.items():
        contender = contenders.of_file(name, Path(config.output_dir))
        path = Path(contender.multiplier["path"])
        if (
            config.resume
            and path.exists()
            and Multiplier.load(path).circuit_identity() != multiplier.circuit_identity()
        ):
            raise ValueError(f"{name} has changed since it entered this front; give the new file another name")
        multiplier.save(path)
        yield contender


def _claim(config: FrontConfig) -> None:
    """Makes the locked folder ready."""
    folder = Path(config.output_dir)
    earlier_runs = contenders.run_folders(folder)
    if config.resume or not (earlier_runs or (folder / "front.json").exists()):
        return
    if not config.overwrite:
        raise ValueError(
            f"{folder} holds an earlier run; choose another output_dir, or pass resume=true or overwrite=true"
        )
    weights = [Path(config.model["weights"]).resolve()] if config.model.get("weights") else []
    remove_files(folder, RESULT_FILES)
    for earlier_run in earlier_runs:
        remove_results(earlier_run, spared=weights)
        remove_files(folder, [f"{earlier_run.name}/config.yaml", f"{earlier_run.name}/.lock"])


def _maker_of_float_model(config: FrontConfig) -> Contender:
    """Returns the contender whose run makes the float model, which in a front of version 1 is a real one."""
    for folder in contenders.run_folders(Path(config.output_dir)):
        weights = contenders.stored_config(folder)["model"].get("weights")
        is_from_another_run = weights and Path(weights).resolve().parent.parent == folder.resolve().parent
        if folder.name == contenders.FLOAT_FOLDER or not is_from_another_run or weights == config.model.get("weights"):
            return contenders.of_earlier_run(folder)
    return contenders.float_model()


def _outcome(config: Config) -> Run | str:
    """Returns a run's result, or why it found no circuit."""
    try:
        return run_of(config, run(config))
    except NoCircuit as error:
        return str(error)


@plain_warnings()
def _outcome_beside_others(config: Config, jobs: int) -> Run | str:
    """Performs a run in a process of its own. What it would print is in its train.log."""
    if setup.choose_device(config.device).type == "cpu":
        torch.set_num_threads(max(torch.get_num_threads() // jobs, 1))
    with redirect_stdout(StringIO()):
        return _outcome(config)


def _outcomes(configs: list[Config], jobs: int) -> Iterator[Run | str]:
    if jobs == 1:
        for config in configs:
            print(f"\nThe run in {config.output_dir}")
            yield _outcome(config)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        futures = [pool.submit(_outcome_beside_others, config, jobs) for config in configs]
        for number, future in enumerate(futures, 1):
            yield future.result()
            print(f"Finished run {number} of {len(futures)}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


class _Competition:
    """The runs of one front, which all start from one float model."""

    def __init__(self, config: FrontConfig) -> None:
        self._config = copy.deepcopy(config)
        self._maker = _maker_of_float_model(config)
        self._float_weights = Path(config.output_dir) / self._maker.folder_name / "float.pt"
        self._entered: set[str] = {contenders.FLOAT_FOLDER}
        self.results: list[Result] = []

    def _run_config(self, contender: Contender, seed_number: int) -> Config:
        makes_float_model = contender.folder_name == self._maker.folder_name and not seed_number
        return contender.run_config(self._config, seed_number, None if makes_float_model else self._float_weights)

    def make_float_model(self) -> None:
        """Trains or loads the float model. In a resumed front, all runs then get the recipe that it began with."""
        maker_config = self._run_config(self._maker, 0)
        use_kept_inputs(maker_config, always=maker_config.resume)
        checkpoint_to_resume(maker_config)
        for key in ("data", "quant", "convert", "calibration", "retrain"):
            setattr(self._config, key, copy.deepcopy(getattr(maker_config, key)))
        maker_folder = Path(maker_config.output_dir)
        # A run that only loads the float model has no checkpoint with which its settings could be compared.
        if maker_folder.name == contenders.FLOAT_FOLDER and (maker_folder / "config.yaml").exists():
            conflicts = differences(contenders.stored_config(maker_folder), asdict(maker_config))
            if conflicts:
                raise ValueError(f"the configuration does not match that of {maker_folder}: {'; '.join(conflicts[:5])}")
        run_in_float(maker_config)

    def survey(self, costs: UnitCosts) -> Survey:
        """Returns the float model on exact multipliers."""
        config = contenders.float_model().run_config(self._config, 0, self._float_weights)
        data = build("data", config.data, device=setup.choose_device(config.device))
        return setup.survey_of(setup.float_model(config, data), config, data, costs)

    def enter(self, entrants: Iterable[Contender]) -> None:
        """Trains each contender that is new, for all seeds."""
        new = []
        for contender in entrants:
            if contender.folder_name not in self._entered:
                self._entered.add(contender.folder_name)
                new.append(contender)
        seeds = self._config.front.seeds
        configs = [self._run_config(contender, number) for contender in new for number in range(seeds)]
        outcomes = list(_outcomes(configs, self._config.front.jobs))
        for position, contender in enumerate(new):
            its_outcomes = outcomes[position * seeds : (position + 1) * seeds]
            runs = [outcome for outcome in its_outcomes if isinstance(outcome, Run)]
            for reason in (outcome for outcome in its_outcomes if isinstance(outcome, str)):
                print(f"warning: {contender.name}: {reason}")
            if runs:
                self.results.append(Result(contender, runs))


def _compete(config: FrontConfig, costs: UnitCosts, multipliers: dict[str, Multiplier]) -> str:
    """Returns the summary. The results are written only once all contenders have run, since any of them could win."""
    folder = Path(config.output_dir)
    options = config.front
    _claim(config)
    earlier_entries = stored_entries(folder)
    earlier_budgets = [entry["budget"] for entry in earlier_entries if entry["goal"] == options.goal]
    budgets = sorted({*options.budgets, *options.per_layer, *earlier_budgets})
    entrants = [*map(contenders.of_earlier_run, contenders.run_folders(folder)), *_copy_files(multipliers, config)]

    competition = _Competition(config)
    competition.make_float_model()
    print("Costing exact 8x8 and the hand-made multipliers on this model's operands", flush=True)
    survey = competition.survey(costs)
    refusals = []
    wanted = [(contenders.for_each_layer, budget) for budget in options.per_layer]
    wanted += [(contenders.for_budget, budget) for budget in options.budgets]
    for contenders_for, budget in wanted:
        try:
            entrants += contenders_for(survey, budget, options)
        except ValueError as error:
            refusals.append(str(error))
            print(f"warning: {error}")
    competition.enter([*entrants, *(contenders.of_rival(rivals.named(name)) for name in options.named)])
    if not competition.results:
        raise ValueError("; ".join(refusals) or "nothing competes; pass front.budgets or front.files")

    late_entrants: list[Contender] = []
    for result in competition.results:
        if not result.is_rival:
            late_entrants += contenders.on_both_sides(survey.rivals, result.cost(options.goal))
        if result.contender.is_file:
            late_entrants += contenders.of_families(survey.rivals, result.cost(options.goal), options.rivals)
    competition.enter(late_entrants)

    results = sorted(competition.results, key=lambda result: (result.cost(options.goal), result.label))
    standings = Standings(results, options.goal, survey.baseline)
    standings.write(folder, budgets, [entry for entry in earlier_entries if entry["goal"] != options.goal])
    return standings.summary(budgets)


def front(config: FrontConfig) -> None:
    """Runs the whole comparison, with each contender and seed as a run in a folder of its own."""
    costs = _checked_costs(config)
    multipliers = _users_multipliers(config)
    with locked(Path(config.output_dir)):
        print(_compete(config, costs, multipliers))
