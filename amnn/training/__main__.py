"""`python -m amnn.training` is `amnn-train`."""

from amnn.training.app import main

main()
