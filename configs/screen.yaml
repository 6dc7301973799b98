# amnn-screen takes train.py's model, data, quant, convert, calibration and hardware keys, and these.
defaults:
  - train
  - _self_

screen:
  multipliers: ??? # a folder of multiplier files, or one .npz of named tables
  sensitivity: false
  goal: energy # or area: what is estimated with hardware.cost=true
  budget: null # a share of the costliest multiplier's cost

hydra:
  help:
    app_name: amnn-screen
