"""This package reads a user's Verilog or BLIF, and turns it into a table or into gates."""
