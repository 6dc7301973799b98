# docs/configs.md explains every key.
defaults:
  - _self_
  - model: small_cnn
  - data: fashion_sample
  - multiplier: starter
  - adder: null
  - quant: default
  - optimizer: adam
  - optimizer@pretrain.optimizer: sgd
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output_dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
overwrite: false
resume: false
checkpoint_steps: 2000 # besides the end of every epoch
keep: best # the epoch with the best validation accuracy, or the last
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
  layers: {} # like overrides, but learned and searched as `multiplier` is; equal ones share one table
  kinds: [all]
  share: true
  gradient: ste
  kernel: auto
  fold_bn: false

calibration:
  method: auto # or minmax, percentile or mse
  percentile: 99.9 # for that method
  batches: 8

retrain:
  epochs: 4
  learn: null # weights, tables or both. null holds a multiplier that you chose fixed, unless `realize` has a budget
  schedule: cosine # or thirds
  table_lr: null # null: scaled to the table's output range
  distillation: 0.9 # the share of the loss that compares with the float model's outputs
  range_lr: 2.0e-3 # of learned ranges
  learn_overrides: null # whether the multipliers of convert.overrides are learned too; null: if you set `learn`
  table_bits: 8 # under the table scheme, a learned table gets at least this many output bits
  table: # constraints on a learned table
    dropped_bits: 0
    keep_zeros: false
    symmetric: false
  distance_penalty: 0.0 # on a learned table's distance from its start
  area_penalty: 1.0 # on a learned circuit's area above its budget
  circuit_share: 0.33 # of the epochs; the others retrain the weights on the discrete circuit

realize: # turns the table into a circuit, and retrains for that
  energy_fj: null # a budget for the unit's energy for one product; without any budget the table stays as it is
  unit_area_um2: null # or a budget for the unit's area for one lane
  area_um2: null # or one for the multiplier's area
  lane: true # area_um2 includes the adders of a dot product
  rounds: 2 # of learning the table and searching for its circuit, which share retrain.circuit_share of the epochs
  effort: 1.0
  time_limit: null # in seconds, for each search

hardware:
  verilog: false
  cost: false
  liberty: null
  unit: # that is costed and exported
    lanes: 16
    dataflow: weight_stationary # or output_stationary
    array_size: 16
    reuse: 64
  power: null
  baseline: null # the multiplier that costs are also compared with; null: exact 8x8
  integer: false # also export the network in integers, with an ONNX graph and a test bench
  activation_bits: null # of that network's tensors between the layers; null: 16, and more where needed
  accumulator_bits: null # its sums wrap at this width

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}
  job:
    chdir: false
  callbacks:
    summary:
      _target_: amnn.training.studies.sweeps.Summary
  help:
    app_name: amnn-train
