"""Reads a detector's data in YOLO's format: a .txt for each image, and a YAML file that names the classes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowerkit.errors import LowerkitError, summary
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.libraries import import_library
from lowerkit.tasks.evaluation.data_files import list_files, read_text_file
from lowerkit.tasks.evaluation.photos import StoredPhoto
from lowerkit.tasks.evaluation.samples import Sample
from lowerkit.wording import counted

YAML_SUFFIXES = (".yaml", ".yml")
# Darknet and tools for annotating have the name of a class on each line of one of these.
_LISTS_OF_NAMES = ("classes.txt", "obj.names")
# Ultralytics allows a share of the image to be this far out of range.
_OVERSHOOT = 0.01
# The folder of a split, such as images/val, is up to this number of levels below the description.
_LEVELS = 2


def find_description(folder: Path) -> Path | None:
    """Return the folder's own YAML file that names classes, if it has one."""
    found = [one for one in sorted(folder.glob("[!.]*")) if one.suffix.lower() in YAML_SUFFIXES and _has_names(one)]
    if len(found) > 1:
        raise LowerkitError(f"{folder} has several data sets: {', '.join(one.name for one in found)}. Give one of them")
    return found[0] if found else None


def read_described(path: Path, classes: Classes, notes: list[str]) -> Iterator[Sample]:
    """Yield the images of the split "val", as ultralytics does. Its `download` is a script, and is never run."""
    description = _read_yaml(path)
    if not (split := next((key for key in ("val", "validation", "test") if description.get(key)), None)):
        raise LowerkitError(f"{path} has no split 'val' or 'test'. Give the folder of the images instead")
    notes.append(f"The images are those of the split {split!r}.")
    entries = description[split] if isinstance(description[split], list) else [description[split]]
    images = [image for entry in entries for image in _list_images(_locate(path, description, str(entry)))]
    return _read_samples(images, description, classes, notes)


def read_images(folder: Path, classes: Classes, notes: list[str]) -> Iterator[Sample]:
    """Yield the images of a folder, with the labels that are beside them or in a folder "labels"."""
    images, description = list_files(folder, "image"), {}
    around = [folder, *folder.parents[:_LEVELS]]
    if path := next(filter(None, map(find_description, around)), None):
        description = _read_yaml(path)
    else:
        places = [*around, *(_find_labels(image).parent for image in images[:1])]
        if lists := [one / name for one in places for name in _LISTS_OF_NAMES if (one / name).is_file()]:
            description = {"names": read_text_file(lists[0]).strip().splitlines()}
    return _read_samples(images, description, classes, notes)


def _read_samples(
    images: Sequence[Path], description: Mapping[str, Any], classes: Classes, notes: list[str]
) -> Iterator[Sample]:
    label_files = list(map(_find_labels, images))
    if (missing := sum(not one.is_file() for one in label_files)) == len(images):
        notes.append("No annotations in COCO's or YOLO's format were found.")
        yield from map(Sample, images)
        return
    if missing:
        notes.append(f"With no .txt, {counted(missing, 'image')} counted as having no object.")
    names = description.get("names") or {}
    declared = names if isinstance(names, Mapping) else dict(enumerate(names))
    meant = classes.match({number: str(name) for number, name in declared.items()}, notes) if declared else {}
    for image, file in zip(images, label_files, strict=True):
        rows = _read_rows(file, has_keypoints="kpt_shape" in description) if file.is_file() else []
        if meant and (unknown := {number for number, _ in rows} - set(meant)):
            raise LowerkitError(f"{file} has the class {min(unknown)}, but the data set names only {len(meant)}")
        boxes = np.array([box for _, box in rows]).reshape(-1, 4) * (StoredPhoto.open(image).size * 2)
        yield Sample(image, {"boxes": boxes, "labels": [meant.get(number, number) for number, _ in rows]})


def _read_rows(path: Path, *, has_keypoints: bool) -> list[tuple[int, tuple[float, ...]]]:
    """Return each class with its edges, as shares of the upright image. Ultralytics too counts equal rows once."""
    rows = []
    for place, line in enumerate(read_text_file(path).splitlines(), 1):
        if line.strip():
            try:
                rows.append(_read_row(line.split()[: 5 if has_keypoints else None]))
            except ValueError as error:
                raise LowerkitError(
                    f"line {place} of {path} is not in YOLO's format, which is the number of a class and then a centre "
                    f"and a size, or a polygon, in shares of the image from 0 to 1: {line[:80]!r}"
                ) from error
    return list(dict.fromkeys(rows))


def _read_row(words: Sequence[str]) -> tuple[int, tuple[float, ...]]:
    number, *shares = map(float, words)
    points = np.array(shares).reshape(-1, 2)
    if not number.is_integer() or len(points) < 2 or not (np.abs(points - 0.5) <= 0.5 + _OVERSHOOT).all():
        raise ValueError
    if len(points) == 2:
        centre, size = points
        points = np.array([centre - size / 2, centre + size / 2])
    return int(number), (*points.min(0), *points.max(0))


def _find_labels(image: Path) -> Path:
    """Return the .txt of an image, which need not exist. It is under "labels" where the image is under "images"."""
    beside = image.with_suffix(".txt")
    places = [place for place, part in enumerate(beside.parts) if part in ("images", "JPEGImages")]
    if not places or beside.is_file():
        return beside
    return Path(*beside.parts[: places[-1]], "labels", *beside.parts[places[-1] + 1 :])


def _locate(path: Path, description: Mapping[str, Any], entry: str) -> Path:
    """A data set is often moved with its description, whose `path` then leads nowhere. Roboflow adds a "../"."""
    root = Path(str(description.get("path") or "."))
    roots = [path.parent / root, path.parent, path.parent.parent / root]
    for candidate in (one / name for name in (entry, entry.removeprefix("../")) for one in roots):
        if candidate.exists():
            return candidate
    raise LowerkitError(f"{path} has its images in {entry}, which is not in {roots[0]}")


def _list_images(place: Path) -> list[Path]:
    """`place` is a folder, or a file with the path of an image on each line."""
    if place.is_dir():
        return list_files(place, "image")
    return [place.parent / line.strip() for line in read_text_file(place).splitlines() if line.strip()]


def _has_names(path: Path) -> bool:
    return path.is_file() and any(line.startswith("names:") for line in read_text_file(path).splitlines())


def _read_yaml(path: Path) -> dict[str, Any]:
    yaml = import_library("yaml")
    try:
        description = yaml.safe_load(read_text_file(path))
    except yaml.YAMLError as error:
        raise LowerkitError(f"{path} is not YAML: {summary(error)}") from error
    if not isinstance(description, dict) or not isinstance(description.get("names"), dict | list):
        raise LowerkitError(f"{path} does not describe a data set for YOLO, since it has no list of `names`")
    return description
