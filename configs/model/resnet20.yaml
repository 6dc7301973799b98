_target_: amnn.training.models.resnet20
weights: null
