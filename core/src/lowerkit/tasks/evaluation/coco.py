"""Reads a detector's data in COCO's format: one JSON file, and the images that it names."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from lowerkit.errors import LowerkitError, summary
from lowerkit.evaluation.job import errors_about
from lowerkit.evaluation.labels import Classes
from lowerkit.tasks.evaluation.data_files import list_files, read_text_file
from lowerkit.tasks.evaluation.photos import StoredPhoto
from lowerkit.tasks.evaluation.samples import Sample, read_coco_annotations

_SECTIONS = ("images", "annotations", "categories")
# Beside its boxes, COCO itself has these files for its other tasks.
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


def find_coco_files(folder: Path) -> list[Path]:
    """Return the files of annotations in a folder and below it."""
    candidates = [one for one in list_files(folder) if one.suffix.lower() == ".json"]
    return [one for one in candidates if not one.name.startswith(_OTHER_TASKS) and _has_sections(one)]


def read_coco(path: Path, classes: Classes, notes: list[str], root: Path | None = None) -> Iterator[Sample]:
    """Yield every image of the file, also those without an object. `root` is a folder that has the images too."""
    try:
        content = json.loads(read_text_file(path))
        declared = {category["id"]: str(category["name"]) for category in content["categories"]}
        by_image = defaultdict(list)
        for annotation in content["annotations"]:
            by_image[annotation["image_id"]].append(annotation)
        # pycocotools takes the images in the order of their ids, which decides between equal scores.
        images = sorted(content["images"], key=lambda image: image["id"])
        names = [image["file_name"] for image in images]
        labels = [read_coco_annotations(by_image.pop(image["id"], [])) for image in images]
    except (ValueError, TypeError, LookupError) as error:
        raise LowerkitError(f"{path} does not have boxes in COCO's format: {summary(error)}") from error
    if by_image:
        raise LowerkitError(f"{path} has annotations for the image {next(iter(by_image))!r}, which it does not list")
    if unknown := {number for label in labels for number in label["labels"]} - set(declared):
        raise LowerkitError(f"{path} has annotations of the category {unknown.pop()!r}, which it does not list")

    meant, finder = classes.match(declared, notes), _ImageFinder(path, root)
    for image, file, label in zip(images, list(map(finder.find, names)), labels, strict=True):
        photo = StoredPhoto.open(file)
        with errors_about(str(file)):
            boxes = photo.place_boxes(label["boxes"], _read_size(image) or photo.size)
        yield Sample(file, label | {"boxes": boxes, "labels": [meant[number] for number in label["labels"]]})


class _ImageFinder:
    """The format does not say where the images are, and each tool has its own place for them."""

    def __init__(self, annotations: Path, root: Path | None) -> None:
        self._annotations, folder = annotations, annotations.parent
        self._root = root or (folder.parent if folder.name.lower().startswith("annotation") else folder)
        split = annotations.stem.rpartition("_")[2]  # The images of instances_val2017.json are in val2017.
        self._folders = [self._root / split, self._root / "images" / split, folder, self._root, self._root / "images"]

    def find(self, file_name: str) -> Path:
        parts = PureWindowsPath(file_name).parts  # That class knows both separators.
        for folder in self._folders:
            if (path := folder / file_name.replace("\\", "/")).is_file():
                return path
        found = self._by_name.get(parts[-1], []) if parts else []
        if len(found) != 1:
            fault = f"could be {found[0]} or {found[1]}" if found else f"is nowhere in {self._root}"
            raise LowerkitError(f"{self._annotations} names the image {file_name!r}, which {fault}")
        return found[0]

    @cached_property
    def _by_name(self) -> Mapping[str, Sequence[Path]]:
        by_name = defaultdict(list)
        for path in list_files(self._root, "image"):
            by_name[path.name].append(path)
        return by_name


def _has_sections(path: Path) -> bool:
    text = read_text_file(path)
    return all(f'"{section}"' in text for section in _SECTIONS)


def _read_size(image: Mapping[str, Any]) -> tuple[float, float] | None:
    width, height = image.get("width"), image.get("height")
    return (float(width), float(height)) if width and height else None
