"""How data sets on disk and in loaders are read, with all the mess that they have. No model is needed for that."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Subset, TensorDataset

from lowerkit import LowerkitError
from lowerkit.cli.task_calibration import read_calibration
from lowerkit.tasks import StoredTask
from lowerkit.tasks.evaluation.evaluators import make_evaluator
from lowerkit.tasks.registry import find_task

LABELS = ["dog", "traffic light", "cat"]
IMAGE = Image.new("RGB", (40, 20))
BOX = [4, 2, 12, 8]


def write(folder, contents):
    for name, content in contents.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(path, exif=content.getexif())
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def read(task, data, labels=LABELS):
    """Return the cases and the notes."""
    stored = StoredTask(task, "model", {}, {"labels.txt": "".join(f"{one}\n" for one in labels).encode()})
    job = make_evaluator(stored).make_job(data, "evaluation")
    return list(job.cases), job.notes


def truths(task, data, **options):
    return {case.file: case.truths and case.truths[0] for case in read(task, data, **options)[0]}


def boxes(data):
    found = truths("object-detection", data)
    return {
        name: [[*edges.round(3), number] for edges, number in zip(one.edges, one.classes, strict=True)]
        for name, one in found.items()
    }


def test_class_folders_are_read_by_name_without_what_is_hidden_or_no_image(tmp_path):
    hidden = [
        "Cat/._a.png",
        "Cat/.DS_Store",
        "Cat/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/Cat/a.png",
        "README.txt",
    ]
    folder = write(tmp_path / ".data", {"Cat/a.png": IMAGE, "Cat/more/b.JPG": IMAGE, "traffic_light/c.png": IMAGE})
    write(folder, dict.fromkeys(hidden, "junk"))
    (folder / "dog").symlink_to(write(tmp_path / "elsewhere", {"d.png": IMAGE}))
    (folder / "Cat/loop").symlink_to(folder)
    assert truths("image-classification", str(folder)) == {"a.png": 2, "b.JPG": 2, "c.png": 1, "d.png": 0}
    assert truths("image-classification", folder / "dog") == {"d.png": None}


def coco(*annotations, image=None, name="a.png"):
    return {
        "images": [
            {"id": 9, "file_name": name, "width": 40, "height": 20} | (image or {}),
            {"id": 2, "file_name": "b.png"},
        ],
        "categories": [{"id": 0, "name": "things"}, {"id": 17, "name": "Cat"}, {"id": 90, "name": "dog"}],
        "annotations": [{"image_id": 9, "category_id": 17, "bbox": [4, 2, 8, 6]} | one for one in annotations or [{}]],
    }


@pytest.mark.parametrize(
    ("annotations", "images", "given", "name"),
    [
        ("_annotations.coco.json", ".", ".", "a.png"),
        ("annotations/instances_val2017.json", "val2017", ".", "a.png"),
        ("annotations/instances_val2017.json", "val2017", "annotations/instances_val2017.json", "a.png"),
        ("labels.json", "data", "labels.json", "a.png"),
        ("result.json", "images", ".", "C:\\Users\\me\\a.png"),
    ],
    ids=["Roboflow", "COCO", "COCO's file", "FiftyOne", "paths of another machine"],
)
def test_coco_is_read_with_gaps_in_its_ids_and_with_images_that_have_no_object(
    tmp_path, annotations, images, given, name
):
    contents = {annotations: coco(name=name), f"{images}/a.png": IMAGE, f"{images}/b.png": IMAGE}
    write(tmp_path, contents | {"annotations/person_keypoints_val2017.json": coco(), "notes.json": {"year": 1}})
    assert boxes(tmp_path / given) == {"b.png": [], "a.png": [[*BOX, 2]]}


def test_a_crowd_stays_one_and_boxes_follow_an_image_that_was_scaled(tmp_path):
    write(tmp_path, {"a.json": coco({}, {"iscrowd": 1}), "a.png": IMAGE.resize((20, 10)), "b.png": IMAGE})
    truth = truths("object-detection", tmp_path)["a.png"]
    assert truth.is_crowd.tolist() == [False, True] and truth.edges[0].tolist() == [2, 1, 6, 4]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_boxes_and_masks_lie_on_the_object_of_a_rotated_photo(tmp_path, orientation, drawn_on):
    stored = IMAGE.copy()
    stored.paste((1, 1, 1), BOX)
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    seen = stored if drawn_on == "stored" else upright
    left, top, right, bottom = seen.getbbox()
    content = coco(
        {"bbox": [left, top, right - left, bottom - top]}, image={"width": seen.width, "height": seen.height}
    )
    mask = Image.fromarray(np.array(seen)[..., 0])
    write(tmp_path, {"a.json": content, "images/a.png": stored, "images/b.png": IMAGE, "masks/a.png": mask})
    assert boxes(tmp_path)["a.png"] == [[*upright.getbbox(), 2]]
    assert np.array_equal(truths("image-segmentation", tmp_path)["a.png"], np.array(upright)[..., 0])


ROW, NAMES = "0 0.2 0.25 0.2 0.3\n", "names: [cat, dog]\n"


@pytest.mark.parametrize(
    ("images", "labels", "more", "given"),
    [
        ("images/val", "labels/val", {"data.yaml": "path: /gone\nval: images/val\nnames:\n  0: cat\n  1: dog"}, "."),
        ("images/val", "labels/val", {"data.yaml": f"val: images/val\n{NAMES}download: exit()"}, "data.yaml"),
        ("images/val", "labels/val", {"data.yaml": NAMES}, "images/val"),
        ("valid/images", "valid/labels", {"data.yaml": f"val: ../valid/images\n{NAMES}"}, "."),
        ("valid/images", "valid/labels", {"data.yaml": NAMES}, "valid"),
        ("images", "labels", {"d.yml": f"val: [v.txt]\n{NAMES}", "v.txt": "./images/a.png\nimages/b.png\n"}, "."),
        (".", ".", {"classes.txt": "cat\r\ndog\r\n"}, "."),
    ],
    ids=["moved", "its file", "one split", "Roboflow", "Roboflow's split", "a list", "LabelImg"],
)
def test_yolo_is_read_by_the_names_of_its_classes(tmp_path, images, labels, more, given):
    polygon = "1 0.1 0.1 0.3 0.1 0.2 0.4\n"
    contents = {f"{images}/a.png": IMAGE, f"{images}/b.png": IMAGE, f"{labels}/a.txt": f"{ROW}\n{ROW}{polygon}"}
    assert boxes(write(tmp_path, contents | more) / given) == {"a.png": [[*BOX, 2], [*BOX, 0]], "b.png": []}
    assert "With no .txt, 1 image counted as having no object." in read("object-detection", tmp_path / given)[1]


def test_yolo_without_names_counts_by_number_and_images_alone_have_no_labels(tmp_path):
    assert truths("object-detection", write(tmp_path, {"images/a.png": IMAGE})) == {"a.png": None}
    assert boxes(write(tmp_path, {"labels/a.txt": ROW})) == {"a.png": [[*BOX, 0]]}


def test_masks_with_a_palette_are_paired_by_name_and_not_calibrated_on(tmp_path):
    mask = Image.new("P", IMAGE.size, 2)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    write(tmp_path, {"JPEGImages/a.jpg": IMAGE, "JPEGImages/b.jpg": IMAGE, "SegmentationClass/a.png": mask})
    for given in (tmp_path, tmp_path / "JPEGImages"):
        [case], notes = read("image-segmentation", given)
        assert (case.truths[0] == 2).all() and notes == ["Of the 2 images, the 1 without a mask were left out."]
    assert [path.name for path in read_calibration(tmp_path, find_task("image-segmentation"))] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    "contents",
    [
        {"1-2.flac": "", "1-2.txt": "Hi, you"},
        {"1/1-2.flac": "", "1/1.trans.txt": "1-1 No\n1-2 Hi, you\n"},
        {"1-2.flac": "", "metadata.csv": '\ufefffile_name,Transcription\n1-2.flac,"Hi, you"\n'},
        {"1-2.flac": "", "metadata.jsonl": '{"file_name": "1-2.flac", "text": "Hi, you"}\n'},
        {"clips/1-2.flac": "", "metadata.tsv": "path\tsentence\n1-2.flac\tHi, you\n"},
    ],
    ids=["beside", "LibriSpeech", "CSV", "JSONL", "Common Voice"],
)
def test_transcripts_are_found(tmp_path, contents):
    [case], _ = read("speech-recognition", write(tmp_path, contents))
    assert case.given.is_file() and case.truths == ["Hi, you"]


def test_texts_come_from_class_folders_or_a_table(tmp_path):
    write(tmp_path, {"val/cat/1.txt": "Purr\n", "pairs.tsv": 'sentence1\tsentence2\tlabel\n"Woof\tBark\t0\n'})
    cases = [case for name in ("val", "pairs.tsv") for case in read("text-classification", tmp_path / name)[0]]
    assert [(case.given, case.truths) for case in cases] == [("Purr", [2]), (('"Woof', "Bark"), [0])]


TWO = {"a.png": IMAGE, "b.png": IMAGE}


@pytest.mark.parametrize(
    ("task", "contents", "message"),
    [
        ("image-classification", {"wolf/a.png": IMAGE}, r"on the folder .*wolf: the program has no class 'wolf'"),
        ("image-classification", {"train/cat/a.png": IMAGE, "val/cat/a.png": IMAGE}, "has the splits train, val"),
        ("image-classification", {"cat/a.png": IMAGE, "b.png": IMAGE}, "b.png is in no folder of a class"),
        ("image-classification", {"metadata.csv": "photo,label\na.png,cat"}, "must have its input in a column 'image'"),
        ("object-detection", {"a.json": coco(), "b.json": coco()}, "several files of annotations: a.json, b.json"),
        ("object-detection", {"a.json": coco(), "b.png": IMAGE}, "'a.png', which is nowhere in"),
        ("object-detection", {"a.json": coco(), "b.png": IMAGE, "x/a.png": IMAGE, "y/a.png": IMAGE}, "could be"),
        ("object-detection", TWO | {"a.json": coco({"category_id": 0})}, "a.png: the program has no class 'things'"),
        ("object-detection", TWO | {"a.json": coco({"category_id": 5})}, "the category 5, which it does not list"),
        ("object-detection", TWO | {"a.json": coco({"image_id": 5})}, "the image 5, which it does not list"),
        ("object-detection", TWO | {"a.json": coco({"bbox": [1]})}, "does not have boxes in COCO's format"),
        ("object-detection", TWO | {"a.json": coco({"bbox": [9, 9, -5, 5]})}, "a box ends before it starts"),
        ("object-detection", TWO | {"a.json": coco(image={"width": 20, "height": 40})}, "turned or cropped since"),
        ("object-detection", TWO | {"a.txt": "0 4 2 12 8"}, "line 1 of .*a.txt is not in YOLO's format"),
        ("object-detection", TWO | {"a.txt": f"{ROW}0 0.5 0.5 0.1 0.1 0.9"}, "line 2 of"),
        ("object-detection", TWO | {"a.txt": "1" + ROW[1:], "classes.txt": "cat"}, "names only 1"),
        ("object-detection", {"a.png": "junk", "a.txt": ROW}, "cannot read .*a.png"),
        ("object-detection", {"data.yaml": f"val: val\n{NAMES}"}, "has its images in val, which is not in"),
        ("object-detection", {"data.yaml": "names: ["}, "is not YAML"),
        ("image-segmentation", {"images/a.png": IMAGE, "masks/b.png": IMAGE}, "has no image of the same name"),
        ("image-segmentation", {"images/a.png": IMAGE, "masks/a.jpg": IMAGE}, "save each mask as a PNG"),
        ("image-classification", {}, "there is no file or folder"),
        ("embedding", {}, "embedding has no measure to evaluate. Those that have one: audio-classification"),
    ],
)
def test_faulty_data_is_refused_with_the_cause(tmp_path, task, contents, message):
    with pytest.raises(LowerkitError, match=message):
        read(task, write(tmp_path / "data", contents))


PIXELS, CLASSES = torch.rand(5, 3, 6, 8), [0, 1, 2, 1, 0]
WAVES, TEXTS = torch.rand(5, 50), list("vwxyz")
NAMED = [LABELS[number] for number in CLASSES]
COLLATING = {"default": None, "list": list, "zip": lambda batch: tuple(zip(*batch, strict=True))}


def assert_read_as(task, data, inputs):
    cases, _ = read(task, data)
    assert [case.truths for case in cases] == [[number] for number in CLASSES]
    for case, wanted in zip(cases, inputs, strict=True):
        assert case.given == wanted if task == "text-classification" else torch.equal(case.given, wanted)


@pytest.mark.parametrize("size", [None, 1, 2, 3])
@pytest.mark.parametrize(
    ("task", "inputs", "key"),
    [
        ("image-classification", PIXELS, "image"),
        ("audio-classification", WAVES, "audio"),
        ("text-classification", TEXTS, "text"),
    ],
    ids=["images", "audio", "texts"],
)
def test_a_loader_of_any_batch_size_gives_each_sample_with_its_label(task, inputs, key, size):
    pairs = list(zip(inputs, CLASSES, strict=True))
    for name, collate in COLLATING.items() if size else [("default", None)]:
        assert_read_as(task, loader := DataLoader(pairs, size, collate_fn=collate), inputs)
        if name != "list":  # A part of a loader no longer says that it has batches.
            assert_read_as(task, iter(loader), inputs)
    assert_read_as(task, DataLoader(list(zip(inputs, NAMED, strict=True)), size), inputs)
    assert_read_as(task, DataLoader([{key: x, "label": y, "id": 7} for x, y in pairs], size), inputs)
    cases, _ = read(task, DataLoader(inputs, size))
    assert [case.truths for case in cases] == [None] * 5


def test_a_sampling_rate_and_a_second_text_are_no_labels():
    [unlabelled], _ = read("audio-classification", [(WAVES[0], 8000)])
    labelled, _ = read("audio-classification", [(WAVES[0], 8000, "cat", "speaker"), ((WAVES[0], 8000), 2)])
    assert [(case.given[1], case.truths) for case in (unlabelled, *labelled)] == [
        (8000, None),
        (8000, [2]),
        (8000, [2]),
    ]
    cases, _ = read("text-classification", [("a", "b"), ("a", "b", 1)])
    assert [(case.given, case.truths) for case in cases] == [(("a", "b"), None), (("a", "b"), [1])]


class Normalize(SimpleNamespace):
    """This stands for torchvision's."""


def test_a_data_sets_own_numbering_and_normalizing_are_undone():
    step = Normalize(mean=[0.5, 0.4, 0.3], std=[0.25] * 3)
    normalized = (PIXELS - torch.tensor(step.mean).view(3, 1, 1)) / 0.25
    data = TensorDataset(normalized, torch.tensor([sorted(LABELS).index(name) for name in NAMED]))
    data.classes, data.transform = sorted(LABELS), SimpleNamespace(transforms=[Path, step])
    cases, notes = read("image-classification", DataLoader(Subset(data, range(5)), 2))
    assert [case.truths[0] for case in cases] == CLASSES and "Normalize was undone" in notes[0]
    torch.testing.assert_close(torch.stack([case.given for case in cases]), PIXELS)


@pytest.mark.parametrize(
    "label",
    [
        {"boxes": torch.tensor([BOX]), "labels": torch.tensor([2]), "image_id": 4},
        [{"label": "Cat", "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), BOX, strict=True))}],
        [{"category_id": 2, "bbox": [4, 2, 8, 6]}],
    ],
    ids=["torchvision", "a pipeline", "COCO"],
)
def test_a_detectors_labels_may_have_the_form_of(label):
    loader = DataLoader([(PIXELS[0], label), (PIXELS[1, :, :5], [])], 2, collate_fn=COLLATING["zip"])
    (first, second), _ = read("object-detection", loader)
    assert (first.truths[0].edges.tolist(), first.truths[0].classes.tolist()) == ([BOX], [2])
    assert not len(second.truths[0].edges)
