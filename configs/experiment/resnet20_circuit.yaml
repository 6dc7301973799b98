# @package _global_
# Learns a circuit for ResNet-20 under an area budget, and writes it as Verilog. Needs the `hardware` extra.
defaults:
  - override /model: resnet20
  - override /data: cifar10
  - override /multiplier: circuit

multiplier:
  bits: [6, 4]
  budget: 790
quant:
  scheme: uniform
pretrain:
  epochs: 60
convert:
  kinds: [conv]
retrain:
  epochs: 9
  distillation: 0.0
  table_lr: 0.02
hardware:
  verilog: true
  cost: true
