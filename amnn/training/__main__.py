"""This module makes `python -m amnn.training` run `amnn-train`."""

from amnn.training.app import main

main()
