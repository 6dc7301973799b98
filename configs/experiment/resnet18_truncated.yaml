# @package _global_
# Retrains a CIFAR-10 ResNet-18 for truncated(8, 8), which stays fixed.
defaults:
  - resnet18_reference
  - override /multiplier: truncated

multiplier:
  columns: 8
retrain:
  epochs: 5
