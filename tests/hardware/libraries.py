"""This module writes small cell libraries for the tests."""

CELLS = {"INV": (1, "A", "!A"), "BUF": (2, "A", "A"), "NAND": (2, "AB", "!(A&B)"), "NOR": (2, "AB", "!(A|B)")}


def liberty(names, time_unit="1ps", time=10):
    """Every cell takes `time`, and no energy of its own."""

    def table(kind, value):
        return f'{kind}(scalar) {{ values("{value}"); }} '

    delays = "".join(table(kind, time) for kind in ("cell_rise", "cell_fall", "rise_transition", "fall_transition"))
    energies = table("rise_power", 0) + table("fall_power", 0)
    cells = [
        f"cell({name}) {{ area: {area}; "
        + "".join(f"pin({p}) {{ direction: input; capacitance: 1; }} " for p in pins)
        + f'pin(Y) {{ direction: output; function: "{function}"; '
        + "".join(
            f'timing() {{ related_pin: "{p}"; {delays}}} internal_power() {{ related_pin: "{p}"; {energies}}} '
            for p in pins
        )
        + "} }"
        for name, (area, pins, function) in CELLS.items()
        if name in names
    ]
    units = f'time_unit: "{time_unit}"; voltage_unit: "1V"; capacitive_load_unit(1, ff); nom_voltage: 1;'
    return "\n".join([f"library(demo) {{ {units}", *cells, "}"])
