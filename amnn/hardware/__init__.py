"""This package estimates what a circuit costs, and searches for a cheaper one."""
