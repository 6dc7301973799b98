# @package _global_
# Trains a CIFAR-10 ResNet-18 in float, and scores it with the exact 8-bit multiplier.
# The other ResNet-18 experiments build on it; pass them its float.pt as model.weights to skip their float training.
defaults:
  - override /model: resnet18
  - override /data: cifar10
  - override /multiplier: exact
  - override /optimizer: adam

bf16: true
multiplier:
  bits: 8
optimizer:
  lr: 1.0e-4
pretrain:
  epochs: 40
convert:
  kinds: [conv]
retrain:
  learn: weights
  epochs: 0
