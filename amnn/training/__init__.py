"""This package holds the Hydra applications. Their interface is the configs, and the code is internal."""
