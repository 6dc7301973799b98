"""This package reads, writes and simulates netlists. It is the only one that starts Yosys."""
