# amnn-front takes train.py's keys and these. It chooses `multiplier`, `retrain.learn` and the budget of `realize` itself.
defaults:
  - train
  - _self_

front:
  goal: energy # or area
  budgets: [] # shares of what exact 8x8 takes in a unit, such as [0.15, 0.2]
  per_layer: [] # budgets for a circuit in each layer, both hand-made and learned
  files: [] # your own multipliers, or folders of them
  named: [] # more hand-made ones, such as [shifter_5x3, truncated_8x8-6]
  seeds: 3 # runs of each contender, from `seed` on
  rivals: 1 # of each family, for each budget and each file
  starts: 1 # learned circuits for each budget, each from a hand-made one of other widths
  jobs: 1 # runs at a time

hydra:
  help:
    app_name: amnn-front
