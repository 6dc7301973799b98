"""This module runs the chains of csrc/gates/search.cpp, whose opening comment describes their circuits."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from amnn.circuits.logic import Gate, Logic
from amnn.hardware import gates_library
from amnn.hardware.cost.mapping import Mapped
from amnn.native.structs import Search

_CHAINS, _ROUNDS = 8, 3  # whatever the number of threads, so that a seed gives one result
_BINS = 60
_BINS_IN_BUDGET = 40
_TEMPERATURES = 0.02, 0.05  # chains take turns with them
_PARITY = 0b10010110
_MAJORITIES = {
    sum((((pattern ^ flips).bit_count() >= 2) << pattern) for pattern in range(8)): flips for flips in range(8)
}


class Adders(Logic):
    """A circuit of mapped cells as full adders. Sums and carries of the same signals share one."""

    def __init__(self, mapped: Mapped) -> None:
        super().__init__(len(mapped.inputs))
        self.nodes: dict[tuple[int, ...], int] = {}
        literals = {"0": 0, "1": 1, **dict(zip(mapped.inputs, self.inputs, strict=True))}
        for cell, nets in mapped.cells:
            inputs = [literals[nets[pin]] for pin in cell.inputs]
            for pin, output in sorted(
                cell.outputs.items(), key=lambda item: item[1].truth in (6, 9, _PARITY, 255 - _PARITY)
            ):
                if len(inputs) == 3 and output.truth in _MAJORITIES:
                    flips = _MAJORITIES[output.truth]
                    literals[nets[pin]] = self._node([bit ^ (flips >> i & 1) for i, bit in enumerate(inputs)]) + 2
                elif len(inputs) == 3 and output.truth in (_PARITY, 255 - _PARITY):
                    literals[nets[pin]] = self._sum(inputs) ^ (output.truth & 1)
                else:
                    literals[nets[pin]] = self._factored(output.truth, inputs)
        self.outputs = [literals[net] for net in mapped.outputs]

    def _factored(self, truth: int, inputs: Sequence[int]) -> int:
        """Returns a compound cell, such as AOI22, as an AND of two parts with inputs of their own.

        Others stay whole.
        """
        patterns = range(1 << len(inputs))
        for flip, mask in product((0, 1), range(1, len(patterns) // 2)):
            ones = [pattern for pattern in patterns if truth >> pattern & 1 != flip]
            left, right = ({pattern & part_mask for pattern in ones} for part_mask in (mask, ~mask))
            if len(left) * len(right) == len(ones):
                parts = (
                    sum((p & part_mask in side) << p for p in patterns)
                    for part_mask, side in ((mask, left), (~mask, right))
                )
                return self.both(*(self.function(part, inputs) for part in parts)) ^ flip
        return self.function(truth, inputs)

    def _node(self, inputs: Sequence[int]) -> int:
        return self.nodes.setdefault(tuple(sorted(inputs)), 2 * (1 + len(self.inputs) + 2 * len(self.nodes)))

    def _sum(self, inputs: Sequence[int]) -> int:
        for flips in product((0, 1), repeat=3):
            existing = self.nodes.get(tuple(sorted(bit ^ flip for bit, flip in zip(inputs, flips, strict=True))))
            if existing:
                return existing ^ sum(flips) & 1
        return self._node(inputs)

    def _add(self, gate: Gate) -> int:
        return self._node([gate.a, gate.b, 0]) + 2 if gate.operator == "&" else self._sum([gate.a, gate.b, 0])

    def genes(self) -> np.ndarray:
        """Returns the genes, with an unused adder before each one and more at the end for the search to use."""
        first = 2 * (1 + len(self.inputs))

        def moved(literals: Any) -> np.ndarray:
            literal_array = np.array(literals, np.int64)
            return np.where(
                literal_array < first, literal_array, literal_array + 4 * ((literal_array - first) // 4 + 1)
            )

        rows = np.pad(moved(list(self.nodes)).reshape(-1, 3), ((0, 4), (3, 0)))
        return np.concatenate([rows.flatten(), moved(self.outputs)]).astype(np.uint16)


def estimated_cost(job: Any, circuit: Adders) -> float:
    """Returns the circuit's cost as the search estimates it, under the goal and the pricing of this job."""
    genes = circuit.genes()
    cost = np.zeros(1, np.float32)
    job = Search(job.goal, job.pricing, start=genes.ctypes.data, best_costs=cost.ctypes.data)
    job.inputs = len(circuit.inputs)
    job.outputs = len(circuit.outputs)
    job.adders = (len(genes) - job.outputs) // 3
    gates_library.run("estimate", job)
    return float(cost[0])


class Candidate(NamedTuple):
    """A circuit that the search has seen."""

    error: float
    cost: float  # by the search's own estimate
    genes: np.ndarray
    outputs: int

    def logic(self, inputs: int, flips: int = 0) -> Logic:
        """Returns the circuit as logic. `flips` has a bit for each input that arrives inverted."""
        logic = Logic(inputs)
        signals = [0, *(literal ^ flips >> i & 1 for i, literal in enumerate(logic.inputs))]
        for node in self.genes[: -self.outputs].reshape(-1, 3).tolist():
            signals += logic.added(*(signals[literal // 2] ^ literal & 1 for literal in node))
        logic.outputs = [signals[literal // 2] ^ literal & 1 for literal in self.genes[-self.outputs :].tolist()]
        return logic


class Chain:
    def __init__(self, job: Any, genes: np.ndarray, seed: int, temperature: float) -> None:
        self._job = Search.from_buffer_copy(job)
        self._genes = genes
        self._best = np.zeros((_BINS, len(genes)), np.uint16)
        self._errors, self._costs = np.full((2, _BINS), np.inf, np.float32)
        self.done = np.zeros(1, np.int64)
        self.stop = np.zeros(1, np.int32)
        arrays = {"start": genes, "best": self._best, "best_errors": self._errors, "best_costs": self._costs}
        for name, array in {**arrays, "done": self.done, "stop": self.stop}.items():
            setattr(self._job, name, array.ctypes.data)
        self._job.adders = (len(genes) - job.outputs) // 3
        self._job.seed = seed
        self._job.temperature = temperature

    def run(self) -> list[Candidate]:
        """Runs the chain, and returns the best circuit that it saw for each cost."""
        gates_library.run("search", self._job)
        rows = zip(self._errors.tolist(), self._costs.tolist(), self._best, strict=True)
        return [Candidate(*row, self._job.outputs) for row in rows if row[0] < np.inf]


def _run(chains: Sequence[Chain], bar: Any, end: float) -> list[Candidate]:
    before = bar.n
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        try:
            futures = [threads.submit(chain.run) for chain in chains]
            while wait(futures, 0.1).not_done and time.monotonic() < end:
                bar.update(before + sum(int(chain.done[0]) for chain in chains) - bar.n)
        finally:
            for chain in chains:
                chain.stop[0] = 1
    return [candidate for future in futures for candidate in future.result()]


def _front(candidates: list[Candidate]) -> list[Candidate]:
    front: list[Candidate] = []
    for contender in sorted(candidates, key=lambda candidate: (candidate.error, candidate.cost)):
        if not front or contender.cost < front[-1].cost:
            front.append(contender)
    return front


def anneal(
    job: Any,
    starts: Sequence[Adders],
    budget_after: Callable[[list[Candidate]], float],
    steps: int,
    seed: int,
    time_limit: float,
) -> tuple[list[Candidate], bool]:
    """Returns the circuits that no cheaper one equals, best first, and whether all `steps` were taken.

    `job` has the goal and the pricing. `budget_after` gives each round its budget, from the circuits so far. After the
    first round, half of the chains go on from the best of those.
    """
    steps_per_round = max(1, steps // (_CHAINS * _ROUNDS))
    end = time.monotonic() + time_limit
    front = list[Candidate]()
    job = Search(job.goal, job.pricing, steps=steps_per_round, bins=_BINS)
    job.inputs = len(starts[0].inputs)
    job.outputs = len(starts[0].outputs)
    with tqdm(total=steps, desc="gate search", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for turn in range(_ROUNDS):
            budget = budget_after(front)
            job.budget = budget
            job.bin_width = budget / _BINS_IN_BUDGET
            best = [candidate.genes for candidate in front if candidate.cost <= 1.05 * budget][: _CHAINS // 2]
            fresh = [starts[(turn + number) % len(starts)].genes() for number in range(_CHAINS - len(best))]
            chains = [
                Chain(job, genes, (seed * _ROUNDS + turn) * _CHAINS + n, _TEMPERATURES[n // 2 % len(_TEMPERATURES)])
                for n, genes in enumerate(best + fresh)
            ]
            front = _front(front + _run(chains, bar, end))
            if any(chain.done[0] < steps_per_round for chain in chains):
                return front, False
    return front, True
