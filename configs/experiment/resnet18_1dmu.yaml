# @package _global_
# Retrains a CIFAR-10 ResNet-18 for EvoApproxLib v2022's mul8u_1DMU, which stays fixed.
defaults:
  - override /model: resnet18
  - override /data: cifar10
  - override /multiplier: file
  - override /optimizer: adam

bf16: true
multiplier:
  path: mul8u_1DMU.v
pretrain:
  epochs: 40
convert:
  kinds: [conv]
retrain:
  learn: weights
  epochs: 15
