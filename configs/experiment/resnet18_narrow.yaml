# @package _global_
# Retrains a CIFAR-10 ResNet-18 for a narrow multiplier. The stem and the classifier stay on exact 8-bit.
defaults:
  - resnet18_reference

multiplier:
  bits: 3
optimizer:
  lr: 2.0e-4
keep: last
convert:
  kinds: [conv, linear]
  overrides:
    conv1: { _target_: amnn.multipliers.exact, bits: 8 }
    fc: { _target_: amnn.multipliers.exact, bits: 8 }
retrain:
  epochs: 10
  learn_overrides: false
  circuit_share: 0.1
realize:
  rounds: 1
