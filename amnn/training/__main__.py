"""`python -m amnn.training` is `amnn-train`."""

from .app import main

main()
