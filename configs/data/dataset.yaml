# Your own torch Datasets of (input, label). Add their arguments with +data.train.NAME=VALUE.
_target_: amnn.training.datasets.from_datasets
train:
  _target_: ???
test:
  _target_: ???
validation: 0.05
workers: 0
classes: null # null reads every sample once, to count them
