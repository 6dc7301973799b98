# @package _global_
# The protocol of Meng et al. (DATE 2025) for truncated(8, 8); pass convert.gradient to choose the estimator.
defaults:
  - resnet18_truncated

bf16: false
batch_size: 64
optimizer:
  lr: 1.0e-3
quant:
  scheme: uniform
  granularity: tensor
calibration:
  method: minmax
retrain:
  epochs: 30
  schedule: thirds
  distillation: 0.0
