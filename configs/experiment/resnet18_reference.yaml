# @package _global_
# Trains a CIFAR-10 ResNet-18 in float, and scores it with the exact 8-bit multiplier.
defaults:
  - override /model: resnet18
  - override /data: cifar10
  - override /multiplier: exact
  - override /optimizer: adam

bf16: true
multiplier:
  bits: 8
pretrain:
  epochs: 40
convert:
  kinds: [conv]
retrain:
  learn: weights
  epochs: 0
