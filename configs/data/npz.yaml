_target_: amnn.training.datasets.from_npz
path: ???
validation: 0.05
shift: 4
flip: true
mean: null
std: null
images: null # whether an array of three axes holds grey images; null: if it is uint8 or uint16
first_label: null # the label of the first class, 0 or 1; it must be given if the lowest label is 1
