"""Registered operators, the choice of kernel behind them, their plain reference and the build. Internal."""
