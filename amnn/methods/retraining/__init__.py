"""This package holds the recipe that retrains a converted model for its multipliers."""
