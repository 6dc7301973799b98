"""Where the folders that ship beside the code are."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """`csrc` or `configs`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
