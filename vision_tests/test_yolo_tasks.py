"""The models of ultralytics as tasks, against `YOLO.predict`."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from ultralytics import YOLO
from ultralytics.utils import ASSETS

import drawn_shapes
import lowerkit
from bare_app import BareApp
from detections import DetectorFile, as_rows, list_backends_of_convolutions, share_matched
from lowerkit import LowerkitError
from lowerkit.cli.main import main
from lowerkit.tasks.media.camera import develop, film
from own_tasks import as_floats, in_pytorch, settle

SIZES = [(160, 120), (97, 230), (96, 96), (41, 57), (640, 203), (333, 334)]


def predict(yolo, image, **options):
    boxes = yolo.predict(image, verbose=False, **options)[0].boxes
    return as_rows(boxes.cls, boxes.conf, boxes.xyxy)


def untrained(name):
    """Return a model whose results differ from place to place, as those of a fresh one do not."""
    yolo = YOLO(f"{name}.yaml")
    settle(yolo.model, torch.stack([as_floats(drawn_shapes.draw(128, 128, seed)[0]) for seed in range(4)]))
    yolo.overrides["imgsz"] = 128
    return yolo


@pytest.fixture
def yolo():
    return YOLO(drawn_shapes.train_yolo().weights)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return shutil.copy(drawn_shapes.train_yolo().weights, tmp_path_factory.mktemp("yolo") / "Tom's best.pt")


@pytest.fixture(scope="module")
def lowered(weights):
    path = weights.with_name("best.pte")
    flags = ["--task", "auto", "--max-side", "640", "--allow-pickle", "--json", "-o", str(path)]
    done = CliRunner().invoke(main, ["lower", str(weights), *flags])
    assert done.exit_code == 0, done.output
    return DetectorFile(path.read_bytes(), json.loads(done.stdout))


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_a_trained_yolo_finds_what_it_does_in_ultralytics(lowered, yolo, size):
    got, wanted = (
        torch.cat([detect(drawn_shapes.draw(*size, seed)[0]) for seed in range(10)])
        for detect in (lowered.detect, lambda image: predict(yolo, image))
    )
    assert len(wanted) >= 10 and share_matched(got, wanted, 0.01, 0.003 * max(size)) >= 0.9
    assert lowered.app.labels == drawn_shapes.LABELS and lowered.app.defaults == {"threshold": 0.25}
    assert list_backends_of_convolutions(lowered.facts) == {"xnnpack"}


def test_the_threshold_goes_down_to_that_of_map_and_up_to_nothing(lowered, yolo):
    images = [drawn_shapes.draw(96, 72, seed)[0] for seed in range(10)]  # These are padded, but not resized.
    got = torch.cat([lowered.detect(image, threshold=0.001) for image in images])
    wanted = torch.cat([predict(yolo, image, conf=0.001) for image in images])
    assert (wanted[:, 1] < 0.01).sum() > 10 and share_matched(got, wanted, 1e-4, 0.01) > 0.97
    assert not len(lowered.detect(images[0], threshold=1))


@pytest.mark.parametrize(
    "camera",
    [
        lowerkit.Camera("nv21", rotation=90, width=160, height=128),
        pytest.param(lowerkit.Camera("bgra", rotation="any"), marks=pytest.mark.long),
    ],
    ids=["fixed", "any"],
)
def test_in_a_cameras_frames_it_finds_what_ultralytics_does_in_the_upright_pictures(yolo, camera):
    program = lowerkit.lower(lowerkit.as_task(yolo, camera=camera, max_side=None if camera.width else 160))
    app, options = BareApp(program.buffer), {"rotation": 90} if camera.rotation == "any" else {}
    frames = [film(camera, torch.tensor(np.array(drawn_shapes.draw(128, 160, seed)[0])), 90) for seed in range(10)]
    got = torch.cat([as_rows(*app.run(frame, **options)) for frame in frames])
    wanted = torch.cat([predict(yolo, Image.fromarray(develop(camera, frame, 90).numpy())) for frame in frames])
    assert len(wanted) >= 10 and share_matched(got, wanted, 0.02, 0.5) >= 0.9
    assert list_backends_of_convolutions(program.report.to_dict()) == {"xnnpack"}


@pytest.mark.long
def test_in_int8_the_boxes_are_decoded_in_float_and_stay_good(yolo):
    quantize = lowerkit.Quantize("int8", skip="model.model.0")
    photos, task = drawn_shapes.train_yolo().list_photos("train"), lowerkit.as_task(yolo, max_side=256)
    file = DetectorFile(lowerkit.lower(task, quantize=quantize, calibration=photos))
    images = [Image.open(path) for path in drawn_shapes.train_yolo().list_photos()[:30]]
    got = torch.cat([file.detect(image, threshold=0.6) for image in images])
    wanted = torch.cat([predict(yolo, image, conf=0.6) for image in images])
    assert len(wanted) > 30 and share_matched(got, wanted, 0.1, 3) > 0.85
    assert file.facts["verdict"]["status"] == "ready" and list_backends_of_convolutions(file.facts) == {"xnnpack"}


@pytest.mark.parametrize(
    ("overrides", "said", "options"),
    [
        ({}, {"preprocess": {"rect": False}}, {"rect": False}),
        ({}, {"preprocess": {"size": (64, 128)}}, {"imgsz": (64, 128)}),
        ({"iou": 0.2, "max_det": 4}, {}, {}),
        ({}, {"postprocess": {"iou": 0.05, "agnostic": True}}, {"iou": 0.05, "agnostic_nms": True}),
    ],
    ids=["square", "size", "overrides", "agnostic"],
)
def test_the_settings_mean_what_they_do_in_ultralytics(yolo, overrides, said, options):
    yolo.overrides |= overrides
    handler = in_pytorch(lowerkit.as_task(yolo, **said))
    images = [drawn_shapes.draw(150, 100, seed)[0] for seed in range(10)]
    got = torch.cat([as_rows(*handler.find_objects(image, 0.002)) for image in images])
    wanted = torch.cat([predict(yolo, image, conf=0.002, **options) for image in images])
    assert share_matched(got, wanted, 0.01, 1) > 0.85


def test_a_backend_that_takes_no_sizes_from_data_gets_a_square_letterbox(yolo):
    task = lowerkit.as_task(yolo).without_sizes_from_data()
    assert task.reference == "ultralytics with rect=False"
    prepared = task.methods["forward"].module.preprocess(torch.zeros(30, 90, 3, dtype=torch.uint8))
    assert prepared.pixels.shape == (1, 3, 96, 96)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("yolo11n", {}), ("yolo26n", {}), ("yolo26n", {"nms": False}), ("yolov8n-seg", {}), ("yolo11n-pose", {})],
    ids=["11", "26", "26-without-nms", "masks", "keypoints"],
)
def test_each_kind_of_head_is_decoded(name, overrides):
    yolo, image = untrained(name), drawn_shapes.draw(128, 90)[0]
    yolo.overrides |= overrides
    task = lowerkit.as_task(yolo, "object-detection", postprocess={"max_detections": 20})
    got, wanted = as_rows(*in_pytorch(task).find_objects(image, 0)), predict(yolo, image, conf=0, max_det=20)
    assert share_matched(got, wanted, 1e-5, 0.05) > 0.8
    assert (task.stored.settings["iou"] is None) == bool(overrides)


def test_a_yolo_that_classifies_or_segments_is_that_task():
    classifier, segmenter = untrained("yolo11n-cls"), untrained("yolo26n-sem")
    handlers = [in_pytorch(lowerkit.as_task(yolo)) for yolo in (classifier, segmenter)]
    for image in (drawn_shapes.draw(*size)[0] for size in [(128, 90), (75, 128)]):
        [best], wanted = handlers[0].run(image, top_k=1), classifier.predict(image, verbose=False)[0].probs
        assert best["score"] == pytest.approx(float(wanted.data[int(best["label"])]), rel=0.01)
        wanted = segmenter.predict(image, verbose=False)[0].semantic_mask.data
        assert len(wanted.unique()) > 2 and (handlers[1].label_pixels(image) == wanted).float().mean() > 0.99


@pytest.mark.long
def test_a_whole_yolo11_runs_in_the_delegate_on_real_photos():
    yolo = untrained("yolo11n")
    photos = [ASSETS / "bus.jpg", ASSETS / "zidane.jpg"]
    facts = lowerkit.lower(lowerkit.as_task(yolo), verify=lowerkit.Verify(inputs=photos)).report.to_dict()
    assert facts["verdict"]["status"] == "ready" and list_backends_of_convolutions(facts) == {"xnnpack"}


def test_the_model_and_the_process_stay_as_they_were(yolo):
    yolo.model.train()
    before = torch.get_num_threads(), os.environ.get("CUDA_VISIBLE_DEVICES"), list(yolo.model.state_dict())
    assert lowerkit.as_task(yolo.model).stored.read_labels() == drawn_shapes.LABELS
    assert (torch.get_num_threads(), os.environ.get("CUDA_VISIBLE_DEVICES"), list(yolo.model.state_dict())) == before
    assert yolo.model.training and yolo.predictor is None


def test_what_a_task_cannot_follow_is_refused(yolo):
    for arguments, message in [
        ({"task": "image-classification"}, "best.pt is a model for object-detection"),
        ({"labels": ["one"]}, "labels has 1 names, and the model gives scores for 3"),
        ({"preprocess": {"mean": 0.5}}, "no setting 'mean' for best.pt. Its settings: size, rect"),
    ]:
        with pytest.raises(LowerkitError, match=message):
            lowerkit.as_task(yolo, **arguments)
    yolo.overrides["augment"] = True
    for model, message in [
        (yolo, "cannot follow augment=True"),
        (YOLO("yolov8n-seg.yaml"), "also gives masks.*name the task object-detection"),
        (YOLO("yolov8n-obb.yaml"), "has the head OBB"),
    ]:
        with pytest.raises(LowerkitError, match=message):
            lowerkit.as_task(model)


def test_the_command_line_lowers_a_best_pt_once_its_pickle_is_allowed(weights, lowered, yolo, tmp_path):
    program, photo = str(weights.with_name("best.pte")), tmp_path / "photo.png"
    drawn_shapes.draw(200, 150)[0].save(photo)
    lower = ["lower", str(weights), "--task", "auto", "-o", str(tmp_path / "other.pte")]
    assert "pass --allow-pickle" in CliRunner().invoke(main, lower).stderr
    assert lowered.facts["model"] == weights.name and lowered.facts["verdict"]["status"] == "ready"
    found = json.loads(CliRunner().invoke(main, ["run", program, str(photo), "--json"]).stdout)["result"]
    wanted = predict(yolo, photo)[0]
    assert found[0]["score"] == pytest.approx(float(wanted[1]), abs=0.01)
