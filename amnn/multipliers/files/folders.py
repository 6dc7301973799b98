"""This module loads many multipliers at once: a folder with its subfolders, or an .npz of named tables."""

import filecmp
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from amnn.multipliers import files
from amnn.multipliers.multiplier import Multiplier, from_stored
from amnn.storage.files import is_hidden


def _of_folder(folder: Path, left_out: set[Path]) -> tuple[dict[str, Multiplier], list[str]]:
    """Returns a folder's multipliers. A library may list one circuit in several folders, and it counts once."""
    multipliers = dict[Path, Multiplier]()
    skipped = []
    for file in sorted(folder.rglob("*")):
        relative = file.relative_to(folder)
        place = file.resolve()
        if is_hidden(relative) or file.suffix.lower() not in files.SUFFIXES or {place, *place.parents} & left_out:
            continue
        twins = [other for other in multipliers if other.name == relative.name]
        try:
            if file.is_file() and not any(filecmp.cmp(folder / twin, file, shallow=False) for twin in twins):
                multiplier = Multiplier.load(file)
                if all(multipliers[twin].circuit_identity() != multiplier.circuit_identity() for twin in twins):
                    multipliers[relative] = multiplier
        except (ValueError, OSError) as error:
            skipped.append(str(error))
    counts = Counter(name for relative in multipliers for name in (relative.stem, relative.name))
    names = [
        next((name for name in (relative.stem, relative.name) if counts[name] == 1), relative.as_posix())
        for relative in multipliers
    ]
    return dict(zip(names, multipliers.values(), strict=True)), skipped


def load_all(path: Path, left_out: Collection[Path] = ()) -> dict[str, Multiplier]:
    """Returns the multipliers by name.

    A warning lists what cannot be read. `left_out` are resolved files and folders.
    """
    if path.is_dir():
        multipliers, skipped = _of_folder(path, {*left_out} - {path.resolve(), *path.resolve().parents})
    elif (named := files.read_named(path)) is None:
        multipliers = {path.stem: Multiplier.load(path)}
        skipped = []
    else:
        multipliers = {name: from_stored(stored, name) for name, stored in named[0].items()}
        skipped = named[1]
    if not multipliers:
        reason = skipped[0] if skipped else f"the formats are {', '.join(files.SUFFIXES)}"
        raise ValueError(f"{path} holds no multiplier files; {reason}")
    if skipped:
        warnings.warn("\n  ".join([f"skipped {len(skipped)} that are no multipliers:", *skipped]), stacklevel=2)
    return multipliers
