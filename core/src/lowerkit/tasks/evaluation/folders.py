"""Reads the data sets that are plain folders or tables: of classes, of masks, of transcripts, and of texts."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lowerkit.errors import LowerkitError, summary
from lowerkit.evaluation.labels import Classes
from lowerkit.evaluation.libraries import import_library
from lowerkit.tasks.evaluation.data_files import list_files, read_text_file
from lowerkit.tasks.evaluation.photos import StoredPhoto
from lowerkit.tasks.evaluation.samples import INPUT_KEYS, Sample, SampleReader

_TABLE_SUFFIXES = (".csv", ".jsonl", ".tsv")
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test"})
# These are the usual names for the folder of a segmenter's images, and for that of its masks, in lower case.
_IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs")
_MASK_FOLDERS = ("masks", "segmentationclass", "annotations", "labels", "mask")


def find_table(path: Path) -> Path | None:
    """Return the path if it is a table, or else a folder's table of the name that Hugging Face gives it."""
    candidates = [path / f"metadata{suffix}" for suffix in _TABLE_SUFFIXES] if path.is_dir() else [path]
    return next((one for one in candidates if one.suffix.lower() in _TABLE_SUFFIXES and one.is_file()), None)


def read_table(path: Path, reader: SampleReader, medium: str) -> Iterator[Sample]:
    """Yield a sample for each row. It names its file from the table's folder, or from "clips" as Common Voice does."""
    for row in _read_rows(path):
        if not isinstance(row, Mapping) or not (sample := reader.split(row)).given or sample.given is row:
            columns = " or ".join(map(repr, INPUT_KEYS[medium]))
            raise LowerkitError(f"each row of {path} must have its input in a column {columns}, and one has none")
        if medium != "text":
            places = [path.parent / str(sample.given), path.parent / "clips" / str(sample.given)]
            sample = Sample(next(filter(Path.is_file, places), places[0]), sample.label)
        yield sample


def read_class_folders(folder: Path, medium: str, classes: Classes, notes: list[str]) -> Iterator[Sample]:
    """Yield the files of a folder for each class. Those of a folder without any such have no labels."""
    paths = list_files(folder, medium)
    loose = [path for path in paths if path.parent == folder]
    names = sorted({path.relative_to(folder).parts[0] for path in paths if path.parent != folder})
    if names and {name.lower() for name in names} <= _SPLITS and not all(map(classes.knows, names)):
        raise LowerkitError(f"{folder} has the splits {', '.join(names)}. Give the folder of one")
    if names and loose:
        raise LowerkitError(
            f"{loose[0]} is in no folder of a class, as the files in {names[0]!r} are. Move it into one"
        )
    meant = classes.match_names(names, notes) if names else {}
    for name, label in meant.items():
        try:
            classes.find(label)
        except LowerkitError as error:
            raise LowerkitError(f"on the folder {folder / name}: {error}") from error
    for path in paths:
        given = read_text_file(path).strip() if medium == "text" else path
        yield Sample(given, meant.get(path.relative_to(folder).parts[0]), path)


def find_images_and_masks(folder: Path) -> tuple[Path, Path | None]:
    """Return the folder of each. `folder` holds them both, or is that of the images or a split below that."""
    if images := _find_folder(folder, _IMAGE_FOLDERS):
        return images, _find_folder(folder, _MASK_FOLDERS)
    for above in (folder, folder.parent):
        if above.name.lower() in _IMAGE_FOLDERS and (masks := _find_folder(above.parent, _MASK_FOLDERS)):
            return folder, masks / folder.relative_to(above)
    return folder, None


def _pair_with_masks(folder: Path, notes: list[str]) -> list[tuple[Path, Path | None]]:
    images, masks = find_images_and_masks(folder)
    if not masks:
        notes.append("No folders 'images' and 'masks' were found.")
        return [(path, None) for path in list_files(images, "image")]
    by_name = {path.relative_to(images).with_suffix(""): path for path in list_files(images, "image")}
    pairs: list[tuple[Path, Path | None]] = []
    for mask in list_files(masks, "image"):
        name = mask.relative_to(masks).with_suffix("")
        if not (image := by_name.get(name) or by_name.get(name.with_name(name.name.removesuffix("_mask")))):
            raise LowerkitError(f"the mask {mask} has no image of the same name in {images}")
        pairs.append((image, mask))
    if unused := len(by_name) - len(pairs):
        notes.append(f"Of the {len(by_name)} images, the {unused} without a mask were left out.")
    return pairs


def read_masks(folder: Path, notes: list[str]) -> Iterator[Sample]:
    pillow = import_library("PIL.Image")
    for image, path in _pair_with_masks(folder, notes):
        if path is None:
            yield Sample(image)
            continue
        try:
            with pillow.open(path) as opened:
                if opened.format == "JPEG":
                    raise ValueError("a JPEG does not keep the numbers of the classes, so save each mask as a PNG")
                # The numbers of a mask with a palette are its classes, so it is not converted.
                mask = np.array(import_library("PIL.ImageOps").exif_transpose(opened))
        except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
            raise LowerkitError(f"cannot read {path}: {summary(error)}") from error
        yield Sample(image, StoredPhoto.open(image).place_mask(mask))


def read_transcripts(folder: Path) -> Iterator[Sample]:
    """Yield each recording with the .txt of its name, or with its line in one of LibriSpeech's .trans.txt."""
    listed = {
        path.with_name(line.partition(" ")[0]): line.partition(" ")[2]
        for path in list_files(folder, "text")
        if path.name.endswith(".trans.txt")
        for line in read_text_file(path).splitlines()
        if line.strip()
    }
    for path in list_files(folder, "audio"):
        beside = path.with_suffix(".txt")
        yield Sample(path, read_text_file(beside) if beside.is_file() else listed.get(path.with_suffix("")))


def read_documents(path: Path) -> Iterator[Sample]:
    """Yield the whole text of a file, or of each .txt in a folder."""
    for one in list_files(path, "text") if path.is_dir() else [path]:
        yield Sample(read_text_file(one), file=one)


def _find_folder(parent: Path, names: tuple[str, ...]) -> Path | None:
    folders = {one.name.lower(): one for one in parent.glob("*") if one.is_dir()}
    return next((folders[name] for name in names if name in folders), None)


def _read_rows(path: Path) -> list[Any]:
    text, suffix = read_text_file(path), path.suffix.lower()
    try:
        if suffix == ".jsonl":
            return [json.loads(line) for line in text.split("\n") if line.strip()]
        # The tables of GLUE and of Common Voice have quotation marks that quote nothing.
        options: dict[str, Any] = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if suffix == ".tsv" else {}
        rows = csv.DictReader(io.StringIO(text, newline=""), **options)
        return [{str(key).strip().lower(): value for key, value in row.items()} for row in rows]
    except (ValueError, csv.Error) as error:
        raise LowerkitError(f"{path} is not a table in {suffix[1:].upper()}: {summary(error)}") from error
