"""This package runs a netlist inside a layer, where no table can hold the multiplier or the adder."""
