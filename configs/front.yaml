# amnn-front takes train.py's keys and these. It chooses `multiplier`, `retrain.learn` and `realize.area_um2` itself.
defaults:
  - train
  - _self_

front:
  budgets: ??? # shares of exact 8x8's lane area, such as [0.09, 0.17]
  rivals: 1 # for each budget, from each of exact, truncated and inverting
  starts: 1 # learned circuits for each budget, from each of exact and inverting

hydra:
  help:
    app_name: amnn-front
