# @package _global_
# What `make run` does: learns a table for the small CNN, turns it into a circuit, and retrains for that.
defaults:
  - override /multiplier: inverting

multiplier:
  bits: [4, 3]
realize:
  energy_fj: 10.0
  rounds: 1
  effort: 0.3
hardware:
  verilog: true
  cost: true
