"""This package holds the applications that compare many multipliers or many runs."""
