_target_: amnn.training.models.small_cnn
width: 16
weights: null
