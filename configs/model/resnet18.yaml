_target_: amnn.training.models.resnet18
weights: null
