# @package _global_
# Retrains a CIFAR-10 ResNet-18 for truncated(8, 8), which stays fixed.
defaults:
  - override /model: resnet18
  - override /data: cifar10
  - override /multiplier: truncated
  - override /optimizer: adam

bf16: true
multiplier:
  bits: 8
  columns: 8
pretrain:
  epochs: 40
convert:
  kinds: [conv]
retrain:
  learn: weights
  epochs: 15
