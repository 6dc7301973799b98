"""The application behind `train.py` and `amnn-train`. Its interface is the configs; the code is internal."""
