"""This module holds the `_target_`s of configs/model."""

import torchvision
from torch import Tensor, nn
from torch.nn.functional import pad, relu


def small_cnn(channels: int, classes: int, width: int = 16) -> nn.Module:
    layers: list[nn.Module] = []
    for outputs in (width, 2 * width, 4 * width):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
        channels = outputs
    model = nn.Sequential()
    model.add_module("features", nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten()))
    model.add_module("classifier", nn.Linear(4 * channels, classes))
    return model


class _Block(nn.Module):
    """A shortcut that changes shape subsamples, and pads the channels with zeros on both sides."""

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.added = (outputs - channels) // 2
        self.conv1 = nn.Conv2d(channels, outputs, 3, 2 if self.added else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added)) if self.added else x
        return relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))) + shortcut)


class ResNet20(nn.Module):
    """The CIFAR network of He et al., 2016."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_Block(max(width // 2, 16), width), _Block(width, width), _Block(width, width))
            for width in (16, 32, 64)
        )
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.layer3(self.layer2(self.layer1(relu(self.bn1(self.conv1(x)))))).mean((2, 3)))


def resnet20(channels: int, classes: int) -> nn.Module:
    return ResNet20(channels, classes)


def resnet18(channels: int, classes: int) -> nn.Module:
    """Returns torchvision's ResNet-18 with a 3x3 stem and no max-pool, for small images."""
    model = torchvision.models.resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(channels, 64, 3, 1, 1, bias=False)
    model.maxpool = nn.Identity()
    return model


def _as_colour(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)


def from_torchvision(channels: int, classes: int, name: str, pretrained: bool = False) -> nn.Module:
    """Returns a model of torchvision.

    A pretrained one keeps every weight but a classifier for another number of classes.
    """
    if name not in torchvision.models.list_models(torchvision.models):
        raise ValueError(f"torchvision has no classification model {name!r}; see torchvision.models.list_models()")
    if channels not in (1, 3):
        raise ValueError(f"torchvision's models take grey or colour images, not {channels} channels")
    if pretrained:
        model = torchvision.models.get_model(name, weights="DEFAULT")
        fresh = dict(torchvision.models.get_model(name, num_classes=classes).named_modules())
        for key, module in list(model.named_modules()):
            if isinstance(module, nn.Linear | nn.Conv2d) and module.weight.shape != fresh[key].weight.shape:
                model.set_submodule(key, fresh[key])
    else:
        model = torchvision.models.get_model(name, num_classes=classes)
    if channels == 1:
        model.register_forward_pre_hook(_as_colour)
    return model
