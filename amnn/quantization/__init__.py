"""Ranges and schemes: how real values become codes."""
