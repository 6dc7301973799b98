_target_: amnn.training.datasets.from_folder
path: ???
size: 224
validation: 0.05
workers: 4
mean: null
std: null
