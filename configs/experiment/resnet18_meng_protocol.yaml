# @package _global_
# The protocol of Meng et al. (DATE 2025) for truncated(8, 8); pass convert.gradient to choose the estimator.
defaults:
  - override /model: resnet18
  - override /data: cifar10
  - override /multiplier: truncated
  - override /optimizer: adam

batch_size: 64
multiplier:
  bits: 8
  columns: 8
pretrain:
  epochs: 40
convert:
  kinds: [conv]
quant:
  granularity: tensor
calibration:
  method: minmax
retrain:
  learn: weights
  epochs: 30
  schedule: thirds
  distillation: 0.0
