# @package _global_
# Learns a 4-bit table and ResNet-20's weights together. Pass model.weights to skip the float training.
defaults:
  - override /model: resnet20
  - override /data: cifar10
  - override /multiplier: truncated

multiplier:
  bits: 4
  columns: 3
pretrain:
  epochs: 60
convert:
  kinds: [conv]
retrain:
  epochs: 15
  learn: both
  distillation: 0.0
  table_lr: 0.05
