_target_: amnn.training.models.from_torchvision
name: resnet18
pretrained: false # true downloads torchvision's default weights
weights: null
