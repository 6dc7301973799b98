"""Netlists to and from plain arrays, and their cost. The only user of Yosys. Internal."""
