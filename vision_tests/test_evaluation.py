"""`evaluate` and `max_drop` on a trained YOLO, against pycocotools, and on the data sets of torchvision."""

import json

import pytest
import torch
import torchvision
from click.testing import CliRunner
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from ultralytics import YOLO

import drawn_shapes
import lowerkit
from coco_files import score_with_pycocotools
from detections import list_backends_of_convolutions
from lowerkit.cli.main import main

# As in COCO itself, the ids have gaps. They are also in another order than the model's labels.
IDS = [17, 3, 90]


@pytest.fixture(scope="module")
def shapes():
    return drawn_shapes.train_yolo()


@pytest.fixture(scope="module")
def task(shapes):
    return lowerkit.as_task(YOLO(shapes.weights), max_side=256)


@pytest.fixture(scope="module")
def in_int8(shapes, task):
    settings = lowerkit.Quantize("int8", validation=shapes.folder, pictures=3)
    return lowerkit.lower(task, quantize=settings, calibration=shapes.folder / "images/train")


@pytest.fixture(scope="module")
def coco(shapes):
    """Return the photos' annotations in COCO's format. They are drawn again, and not read from YOLO's files."""
    images, annotations = [], []
    for path in shapes.list_photos():
        number, (width, height) = int(path.stem), Image.open(path).size
        images.append({"id": number, "file_name": str(path), "width": width, "height": height})
        for label, left, top, right, bottom in drawn_shapes.draw(width, height, number)[1]:
            box = [left, top, right - left, bottom - top]
            annotations.append({"id": len(annotations), "image_id": number, "category_id": IDS[label], "bbox": box})
    categories = [{"id": number, "name": name.title()} for number, name in zip(IDS, drawn_shapes.LABELS, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories}


def score(coco, detect):
    """`detect` takes a path, and returns the number of the label, the score and the edges of each box."""
    detections = [
        {"image_id": image["id"], "category_id": IDS[int(label)], "score": score, "bbox": [x, y, right - x, bottom - y]}
        for image in coco["images"]
        for label, score, (x, y, right, bottom) in detect(image["file_name"])
    ]
    return score_with_pycocotools(coco, detections)


@pytest.fixture(scope="module")
def of_ultralytics(shapes, coco):
    yolo = YOLO(shapes.weights)

    def detect(path):
        boxes = yolo.predict(path, conf=0.001, verbose=False)[0].boxes
        return zip(boxes.cls.tolist(), boxes.conf.tolist(), boxes.xyxy.tolist(), strict=True)

    return score(coco, detect)


def test_map_is_that_of_pycocotools_from_every_form_of_the_data(shapes, coco, in_int8, tmp_path):
    run, number = lowerkit.pipeline(in_int8.buffer), drawn_shapes.LABELS.index
    detect = lambda path: [
        (number(one["label"]), one["score"], one["box"].values()) for one in run(path, threshold=0.001)
    ]
    wanted = score(coco, detect)
    (annotations := tmp_path / "instances.json").write_text(json.dumps(coco))
    dataset = torchvision.datasets.CocoDetection(shapes.folder, annotations, transforms.ToTensor())
    loader = DataLoader(dataset, batch_size=7, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    for data in (shapes.folder / "data.yaml", annotations, loader):
        assert list(lowerkit.evaluate(in_int8, data).measures.values()) == pytest.approx(wanted, abs=0.05)


def test_int8_keeps_the_map_of_ultralytics_within_two_points(in_int8, of_ultralytics):
    facts = in_int8.report.to_dict()
    measures = facts["evaluation"]["measures"]
    assert of_ultralytics[0] > 50 and [one["reference"] for one in measures] == pytest.approx(of_ultralytics, abs=1)
    assert measures[0]["value"] > of_ultralytics[0] - 2 and measures[0]["change"] > -2
    assert list_backends_of_convolutions(facts) == {"xnnpack"} and not facts["verification"]["demoted"]
    layers = facts["quantization"]["forward"]["layers"]
    assert sum(layer["precision"] == "int8" for layer in layers if "conv" in layer["op"]) > 15
    assert str(in_int8.report).startswith("On 60 images, mAP is ")
    assert in_int8.report.to_html().count("<img") == 3 * 3


@pytest.mark.long
def test_the_command_compares_with_the_pickle_and_is_a_gate(shapes, in_int8, tmp_path):
    in_int8.save(file := tmp_path / "int8.pte")
    arguments = ["evaluate", str(file), str(shapes.folder), "--reference", str(shapes.weights), "--allow-pickle"]
    done = CliRunner().invoke(main, [*arguments, "--max-drop", "5", "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["measures"] == in_int8.report.to_dict()["evaluation"]["measures"]


def test_an_image_folder_is_read_by_the_names_of_its_classes_and_without_its_normalizing(tmp_path):
    colours = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}
    for name, colour in colours.items():
        (tmp_path / name).mkdir()
        Image.new("RGB", (20, 20), colour).save(tmp_path / name / "photo.png")
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    preprocess = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor(), normalize])
    brightest = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    program = lowerkit.lower(lowerkit.as_task(brightest, labels=list(colours), preprocess=preprocess, max_side=32))
    loader = DataLoader(torchvision.datasets.ImageFolder(tmp_path, preprocess), batch_size=2)
    assert lowerkit.evaluate(program, loader).value == lowerkit.evaluate(program, tmp_path).value == 100
