# @package _global_
# Retrains a CIFAR-10 ResNet-18 for EvoApproxLib v2022's mul8u_1DMU, which stays fixed.
defaults:
  - resnet18_reference
  - override /multiplier: file

multiplier:
  path: mul8u_1DMU.v
retrain:
  epochs: 5
