# Your own torch Datasets of (input, label). Add their arguments with +data.train.NAME=VALUE.
_target_: amnn.training.datasets.from_datasets
train:
  _target_: ???
test:
  _target_: ???
validation: 0.05
workers: 0
classes: null # null reads every sample once, to count them
first_label: null # the label of the first class, 0 or 1; it must be given if the lowest label is 1
