"""This module replaces some files of a folder all together, or not at all."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def _remove_abandoned(folder: Path) -> None:
    """Removes what dead writers have left. A live writer holds the lock in its own folder."""
    for partial in folder.glob(".partial-*/"):
        with suppress(Timeout, OSError), FileLock(partial / "lock", timeout=0):
            shutil.rmtree(partial, ignore_errors=True)


def _move(names: Collection[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)


def _remove_empty_parents(folder: Path, names: Collection[str]) -> None:
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # it is still in use
            (folder / parent).rmdir()


def remove_files(folder: Path, names: Collection[str]) -> None:
    """Removes those of the files that exist, and the subfolders that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    _remove_empty_parents(folder, names)


def _swap(folder: Path, staged: Path, aside: Path, earlier: Collection[str]) -> None:
    new = sorted(
        (str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()),
        key=lambda name: name == "manifest.json",
    )
    old = [name for name in dict.fromkeys([*new[-1:], *earlier, *new]) if (folder / name).is_file()]
    try:
        _move(old, folder, aside)
        _move(new, staged, folder)
    except BaseException:
        _move([name for name in new if not (staged / name).exists()], folder, staged)
        _move([name for name in old if (aside / name).exists()], aside, folder)
        raise
    _remove_empty_parents(folder, old)


@contextmanager
def staging(folder: Path, earlier: Collection[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files then take the place of the `earlier` ones. manifest.json comes last."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name, FileLock(Path(name, "lock")):
        staged = Path(name, "new")
        staged.mkdir()
        yield staged
        _swap(folder, staged, Path(name, "earlier"), earlier)
