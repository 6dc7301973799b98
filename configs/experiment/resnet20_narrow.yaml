# @package _global_
# Retrains ResNet-20 for a narrow multiplier. The stem and the classifier stay on exact 8-bit.
# Pass model.weights to skip the float training.
defaults:
  - override /model: resnet20
  - override /data: cifar10
  - override /multiplier: exact

multiplier:
  bits: 3
optimizer:
  lr: 2.0e-3
pretrain:
  epochs: 60
keep: last
convert:
  overrides:
    conv1: { _target_: amnn.multipliers.exact, bits: 8 }
    linear: { _target_: amnn.multipliers.exact, bits: 8 }
retrain:
  epochs: 10
  learn: weights
  learn_overrides: false
  circuit_share: 0.1
realize:
  rounds: 1
