import numpy as np
import pytest

from amnn.hardware.cost.mapped_multipliers import library_of
from amnn.hardware.cost.mapping import Mapped, Placed
from amnn.hardware.search.annealing import Adders, Candidate, estimated_cost
from amnn.native.structs import Search

CELLS = {cell.name: cell for cell in library_of(None).cells}


def alone(cell):
    nets = {pin: pin for pin in (*cell.inputs, *cell.outputs)}
    return Adders(Mapped(list(cell.inputs), [Placed(cell, nets)], list(cell.outputs)))


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_keeps_its_function(name):
    graph, cell = alone(CELLS[name]), CELLS[name]
    logic = Candidate(0, 0, graph.genes(), len(graph.outputs)).logic(len(cell.inputs))
    for values, output in zip(logic.values(logic.outputs), cell.outputs.values(), strict=True):
        assert values.tolist() == (output.truth >> np.arange(len(values)) & 1).tolist()


@pytest.mark.parametrize("name", [name for name in CELLS if name.startswith(("AOI", "OAI", "NAND", "NOR", "XOR"))])
def test_the_search_knows_the_area_of_a_compound_cell(name):
    assert estimated_cost(Search(), alone(CELLS[name])) == pytest.approx(CELLS[name].area, rel=0.2)
