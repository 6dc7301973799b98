_target_: amnn.training.datasets.fashion_sample
validation: 0.1
shift: 0
flip: false
