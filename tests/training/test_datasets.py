import numpy as np
import pytest
import torch
from PIL import Image

from amnn.training import datasets
from amnn.training.data.splits import in_order

CPU = torch.device("cpu")
RAMP = np.linspace(0.1, 0.9, 256).reshape(16, 16)
PIXELS, LABELS = np.random.default_rng(0).integers(0, 256, (12, 6, 7, 3), dtype="u1"), np.arange(12) % 3


def from_arrays(folder, x, y=LABELS, **options):
    np.savez(folder / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return datasets.from_npz(folder / "d.npz", device=CPU, validation=0.25, shift=1, flip=True, **options)


def seen(data):
    """The test set as the model gets it."""
    inputs, labels = next(data.test.batches(in_order(data.test, 100)))
    return data.normalized(inputs), labels


def from_images(folder, image, suffix):
    for name in ("train/a", "train/b", "test/a", "test/b"):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image if name != "test/b" else (RAMP * 255).round().astype("u1")).save(
            folder / name / f"0.{suffix}"
        )
    return datasets.from_folder(folder, CPU, 14, 0.5, 0, 0.0, 1.0)


@pytest.mark.parametrize(
    ("image", "suffix"),
    [((RAMP * 65535).astype("u2"), "png"), ((RAMP * 65535).astype(">u2"), "tif"), (RAMP.astype("f"), "tif")],
)
def test_deep_images_keep_their_values(image, suffix, tmp_path):
    deep, plain = seen(from_images(tmp_path, image, suffix))[0]
    torch.testing.assert_close(deep, torch.tensor(RAMP[1:-1, 1:-1]).float().expand(3, -1, -1), rtol=0, atol=2e-5)
    torch.testing.assert_close(deep, plain, rtol=0, atol=0.51 / 255)


def test_a_float_image_of_another_range_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"0.tif holds values from 25.5 to 229.5"):
        seen(from_images(tmp_path, (RAMP * 255).astype("f"), "tif"))


def test_stray_files_are_left_out_and_a_damaged_image_is_named(tmp_path):
    clean = from_images(tmp_path, PIXELS[0], "png")
    for stray in ("test/a/._0.png", "test/a/Thumbs.db", "train/__MACOSX/0.png", "train/a/.ipynb_checkpoints/0.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_bytes(b"\0\5")
    data = from_images(tmp_path, PIXELS[0], "png")
    assert (data.classes, data.fingerprint) == (2, clean.fingerprint)
    (file := tmp_path / "test/a/0.png").write_bytes(file.read_bytes()[:60])
    with pytest.raises(ValueError, match="0.png is no readable image"):
        seen(data)


@pytest.mark.parametrize(
    "x",
    [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS.astype("u2") * 257, PIXELS / 255, (PIXELS / 255).astype(">f4")],
    ids=["NHWC", "NCHW", "16-bit", "float64", "big-endian"],
)
def test_arrays_of_the_same_images(x, tmp_path):
    data = from_arrays(tmp_path, x, mean=0.5, std=0.25)
    torch.testing.assert_close(seen(data)[0], (torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25)
    assert data.normalized(next(data.train.batches([torch.arange(4)], 1))[0]).shape == (4, 3, 6, 7)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_grey_images_get_their_own_statistics(dtype, tmp_path):
    inputs, _ = seen(from_arrays(tmp_path, PIXELS[..., 0].astype(dtype)))
    assert inputs.shape == (12, 1, 6, 7) and abs(inputs.mean()) < 1e-5 and abs(inputs.std(correction=0) - 1) < 1e-5


@pytest.mark.parametrize("x", [RAMP[:12], RAMP[:12].reshape(12, 2, 8), np.arange(24).reshape(12, 2)])
def test_other_arrays_reach_the_model_as_they_are(x, tmp_path):
    data, expected = from_arrays(tmp_path, x), torch.tensor(x)
    torch.testing.assert_close(seen(data)[0], expected.float() if expected.is_floating_point() else expected)
    assert all(
        (row == expected.float()).flatten(1).all(1).any() for row in next(data.train.batches([torch.arange(9)], 1))[0]
    )


@pytest.mark.parametrize(("y", "first"), [(LABELS + 1, 1), (LABELS[:, None] * 1.0, 0), (np.eye(3)[LABELS], 0)])
def test_labels_as_people_save_them(y, first, tmp_path):
    data = from_arrays(tmp_path, PIXELS, y, first_label=first)
    assert data.classes == 3 and seen(data)[1].tolist() == LABELS.tolist()


def test_labels_from_one_are_refused_until_the_user_settles_them(tmp_path):
    with pytest.raises(ValueError, match="first_label=1.*first_label=0"):
        from_arrays(tmp_path, PIXELS, LABELS + 1)
    assert [from_arrays(tmp_path, PIXELS, LABELS + 1, first_label=first).classes for first in (0, 1)] == [4, 3]


def test_a_dataset_with_labels_from_one():
    pairs = [(torch.zeros(2), label) for label in (1, 2, 3, 3)]
    options = {"device": torch.device("cpu"), "validation": 0.25, "workers": 0}
    for classes in (None, 3):
        with pytest.raises(ValueError, match="first_label=1"):
            datasets.from_datasets(pairs, pairs, classes=classes, **options)
        data = datasets.from_datasets(pairs, pairs, classes=classes, first_label=1, **options)
        assert data.classes == 3 and next(data.test.batches([torch.arange(4)]))[1].tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (PIXELS.astype("i8"), LABELS, "save it as uint8"),
        (PIXELS * np.nan, LABELS, "NaN"),
        (np.zeros((12, 8, 8, 5), "u1"), LABELS, "neither NCHW"),
        (PIXELS, LABELS / 2, "class number"),
        (PIXELS, LABELS - 1, "class number"),
    ],
)
def test_bad_arrays(x, y, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_arrays(tmp_path, x, y)
