_target_: amnn.training.datasets.from_npz
path: ???
validation: 0.05
shift: 4
flip: true
mean: null
std: null
