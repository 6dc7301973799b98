# docs/configs.md explains every key.
defaults:
  - _self_
  - model: small_cnn
  - data: fashion_sample
  - multiplier: truncated
  - quant: default
  - optimizer: adam
  - optimizer@pretrain.optimizer: sgd
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output_dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
overwrite: false
seed: 0
device: auto
execution: auto
bf16: false
fuse: false
batch_size: 128
eval_batch_size: 250

pretrain:
  epochs: 6 # of float training, which is skipped if the model comes with weights
  always: false # train in float even then

convert:
  skip: []
  overrides: {}
  kinds: [conv, linear]
  share: true
  gradient: ste
  kernel: auto
  fold_bn: false

calibration:
  method: percentile
  percentile: 99.9
  batches: 8

retrain:
  epochs: 4
  learn: both # weights, tables or both
  table_lr: null # null: scaled to the table's output range

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}
  job:
    chdir: false
  help:
    app_name: amnn-train
