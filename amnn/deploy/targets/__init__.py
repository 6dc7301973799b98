"""This package has one module for each form in which an integer network can be exported."""
