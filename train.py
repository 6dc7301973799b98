"""Trains a network with an approximate multiplier. `python train.py --help` lists the options."""

from amnn.training.app import main

if __name__ == "__main__":
    main()
