"""This module finds where the folders that ship beside the code are."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """Returns `csrc` or `configs`, which lie inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
