"""This module reads folders of image files, with a subfolder for each class."""

from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import is_image_file
from torchvision.transforms.functional import pil_to_tensor

from amnn.storage.files import is_hidden

_WHITE = {"I": 65535, "F": 1}  # by Pillow's mode: integers of more than 8 bits, and floats


def _opened(path: str) -> Image.Image:
    """Returns the image in 8-bit colour or, if it is deeper, in floats from 0 to 255."""
    try:
        with Image.open(path) as image:
            white = _WHITE.get(image.mode.partition(";")[0])
            if white is None:
                return image.convert("RGB")
            values = np.asarray(image, dtype=np.float32)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is no readable image: {error}") from error
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"{path} holds values from {values.min():g} to {values.max():g}, but must stay from 0 to {white}; "
            "rescale it, or read it with data=dataset"
        )
    return Image.fromarray(values * np.float32(255 / white))


def as_colour_tensor(image: Image.Image) -> Tensor:
    return pil_to_tensor(image).expand(3, -1, -1)


class ClassFolders(ImageFolder):
    """A folder of images for each class. Hidden files and folders, and files that are no images, are left out."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, loader=_opened, is_valid_file=self._counts)

    def _counts(self, path: str) -> bool:
        return is_image_file(path) and not is_hidden(Path(path).relative_to(self.root))

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        names = [name for name in super().find_classes(directory)[0] if not is_hidden(Path(name))]
        return names, {name: number for number, name in enumerate(names)}

    def listing(self) -> list[tuple[str, int]]:
        """Returns each file's name and size."""
        return [(Path(path).relative_to(self.root).as_posix(), Path(path).stat().st_size) for path, _ in self.samples]
