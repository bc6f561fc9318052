"""`evaluate` on each kind of task, against what the checkpoint's own library and a library of measures make of it."""

import base64
import io
import json
import math
import pickle
import re

import jiwer
import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.utils.data import DataLoader

import lowerkit
from checkpoints import ANIMALS, photo, sound
from coco_files import score_with_pycocotools
from lowerkit import LowerkitError, Quantize
from lowerkit.cli.main import main

pytestmark = pytest.mark.slow

LABELS = list(ANIMALS["id2label"].values())
PHOTOS = [photo(120 + 8 * (seed % 3), 96, seed) for seed in range(12)]


def test_a_classifiers_accuracy_on_class_folders_is_that_of_transformers(lowered, tmp_path):
    model, ranks = lowered("image_classifier"), [0] * 6 + [1, 2, 3, 4, 5, 5]
    classify = hf.pipeline("image-classification", str(model.folder), top_k=6)
    for number, (image, rank) in enumerate(zip(PHOTOS, ranks, strict=True)):
        (folder := tmp_path / classify(image)[rank]["label"].upper()).mkdir(exist_ok=True)
        image.save(folder / f"{number}.png")
    result = lowerkit.evaluate(model.run, tmp_path, reference=lowerkit.pretrained(model.folder))
    assert result.measures == pytest.approx({"top-1": 50, "top-5": 1000 / 12}) and result.change == 0
    assert lowerkit.evaluate(model.path, PHOTOS, reference=model.path).measures == {"top-1": 100, "top-5": 100}
    assert str(tmp_path) not in json.dumps(result.to_dict())


@pytest.mark.long
def test_a_text_classifier_takes_texts_and_pairs_with_labels(lowered):
    model, texts = lowered("text_classifier"), ["the sea", "a cat", "salt", "one more"]
    classify = hf.pipeline("text-classification", str(model.folder), top_k=None)
    data = [(text, classify([text])[0][-(place == 0)]["label"]) for place, text in enumerate(texts)]
    data.append(("the sea", "a cat", classify([{"text": "the sea", "text_pair": "a cat"}])[0][0]["label"]))
    assert lowerkit.evaluate(model.path, data).value == 80


@pytest.mark.long
def test_a_detectors_map_is_that_of_pycocotools_on_the_boxes_of_transformers(lowered, tmp_path):
    model, generator = lowered("conditional_detr"), np.random.default_rng(0)
    network, processor = (
        kind.from_pretrained(model.folder) for kind in (hf.AutoModelForObjectDetection, hf.AutoImageProcessor)
    )
    images, detections, annotations = [], [], []
    for number, image in enumerate(PHOTOS):
        image.save(tmp_path / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": image.width, "height": image.height})
        with torch.no_grad():
            outputs = network(**processor(image, return_tensors="pt"))
        [found] = processor.post_process_object_detection(outputs, threshold=0.001, target_sizes=[image.size[::-1]])
        for place, (label, score, box) in enumerate(zip(found["labels"], found["scores"], found["boxes"], strict=True)):
            one = {
                "image_id": number,
                "category_id": 70 - 10 * int(label),
                "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
            }
            detections.append(one | {"score": float(score)})
            if place < 8 and number and generator.uniform() < 0.7:
                moved = (one["bbox"] * generator.uniform(0.9, 1.1, 4)).tolist()
                annotations.append(one | {"bbox": moved, "iscrowd": int(place == 7)})
    categories = [{"id": 70 - 10 * number, "name": name.title()} for number, name in enumerate(LABELS)]
    dataset = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "boxes.json").write_text(json.dumps(dataset))

    result, wanted = lowerkit.evaluate(model.path, tmp_path), score_with_pycocotools(dataset, detections)
    assert list(result.measures.values()) == pytest.approx(wanted, abs=1) and 10 < wanted[0] < 90


def test_a_segmenters_miou_is_scikit_learns_on_the_masks_of_transformers(lowered, tmp_path):
    model, found, masks = lowered("segformer", max_side=400), [], []
    network = hf.AutoModelForSemanticSegmentation.from_pretrained(model.folder)
    processor = hf.AutoImageProcessor.from_pretrained(model.folder)
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number, image in enumerate(PHOTOS[:3]):
        outputs = network(**processor(image, return_tensors="pt"))
        found.append(processor.post_process_semantic_segmentation(outputs, [image.size[::-1]])[0].numpy())
        masks.append(mask := np.roll(found[-1], 2, axis=1).astype(np.uint8))
        mask[:10] = 255
        image.save(tmp_path / f"images/{number}.png")
        Image.fromarray(mask).save(tmp_path / f"masks/{number}.png")
    wanted, got = (np.concatenate([one[10:].ravel() for one in side]) for side in (masks, found))
    result = lowerkit.evaluate(model.path, tmp_path)
    assert result.value == pytest.approx(100 * jaccard_score(wanted, got, average="macro"), abs=1) and result.value < 95


@pytest.mark.filterwarnings("ignore:the transcript .* was cut off")
@pytest.mark.parametrize("name", ["ctc", pytest.param("whisper", marks=pytest.mark.long)])
def test_the_word_error_rate_is_jiwers(lowered, name):
    model, clips = lowered(name), [sound(1, seed=seed) for seed in range(3)]
    written = [model.run(clip) for clip in clips]
    transcripts = [written[0].swapcase() + "!", written[1] + " and more", "something else"]
    marks = jiwer.SubstituteRegexes({"'": "", r"[!-#%-*,-/:;?@\[-\]_{}]": " "})
    plain = jiwer.Compose([jiwer.ToLowerCase(), marks])
    result = lowerkit.evaluate(
        model.path, zip(clips, transcripts, strict=True), reference=lowerkit.pretrained(model.folder)
    )
    assert result.value == pytest.approx(100 * jiwer.wer(plain(transcripts), plain(written)))
    assert result.change == 0 and result.value > 0


@pytest.mark.parametrize("name", ["chat_model", pytest.param("plain_language_model", marks=pytest.mark.long)])
def test_perplexity_is_that_of_transformers_on_pieces_that_fit_the_cache(lowered, name, tmp_path):
    model, text = lowered(name), "Why is the sea salty? Rivers bring salt from the rocks, and only water leaves.\n" * 2
    network, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(model.folder),
        hf.AutoTokenizer.from_pretrained(model.folder),
    )
    opening, losses = tokenizer.encode(""), []
    for piece in torch.tensor(tokenizer.encode(text, add_special_tokens=False)).split(
        network.config.max_position_embeddings - len(opening)
    ):
        ids = torch.tensor([opening + piece.tolist()])
        losses += [network(ids, labels=ids).loss.item()] * (ids.numel() - 1)
    (tmp_path / "corpus.txt").write_text(text, newline="\n")
    result = lowerkit.evaluate(model.run, tmp_path / "corpus.txt", reference=lowerkit.pretrained(model.folder))
    assert result.value == pytest.approx(math.exp(np.mean(losses)), rel=1e-3)
    assert abs(result.change) < 1e-3 * result.value and result.to_dict()["samples"] > 1


def test_the_command_prints_the_measure_and_saves_a_page_but_over_none_of_the_data(lowered, tmp_path, monkeypatch):
    model = lowered("image_classifier")
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "val" / model.run(PHOTOS[0])[0]["label"]).mkdir(parents=True)
    PHOTOS[0].save(folder / "a.png")

    def command(*flags, status=0):
        done = CliRunner().invoke(main, ["evaluate", str(model.path), "val", *map(str, flags)], catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    assert command().startswith("On 1 image, top-1 is 100.00% (95% interval: too little data).\ntop-5: 100.00%")
    facts = json.loads(command("--reference", model.folder, "--max-drop", 0, "--html", "page.html", "--json"))
    assert facts["measures"][0]["change"] == 0 and "top-1 is 100.00%" in (tmp_path / "page.html").read_text("utf-8")
    assert "it is no page" in command("--html", folder / "a.png", status=1)
    assert "--max-drop needs --reference" in command("--max-drop", 1, status=2)
    assert "has no option data" in command("--option", "data=1", status=1)

    # The program is evaluated last, and now gives its worst classes first.
    results = iter([lambda found: found, lambda found: found[::-1]])
    monkeypatch.setattr("lowerkit.tasks.evaluation.evaluators._call_once", lambda *_, **__: next(results)(best))
    best = [{"label": str(LABELS.index(one["label"])), "score": one["score"]} for one in model.run(PHOTOS[0])]
    failed = command("--reference", model.path, "--max-drop", 1, status=3)
    assert "gate failed: the finished program's top-1 is 100.00 points worse" in failed


def test_a_reference_must_be_of_the_same_task(lowered):
    path = lowered("image_classifier").path
    with pytest.raises(LowerkitError, match="is for image-classification, and the reference for image-segmentation"):
        lowerkit.evaluate(path, PHOTOS, reference=lowered("segformer", max_side=400).path)
    with pytest.raises(LowerkitError, match="a module alone does not say how its input is prepared"):
        lowerkit.evaluate(path, PHOTOS, reference=torch.nn.Identity())
    with pytest.raises(LowerkitError, match="on image 1: this model takes one image, not int"):
        lowerkit.evaluate(path, [(PHOTOS[0], 0), (3, 0)])
    with pytest.raises(LowerkitError, match="image-classification has no option threshold"):
        lowerkit.evaluate(path, [(PHOTOS[0], 0)], threshold=0.3)


def test_a_task_is_calibrated_on_a_loader_as_on_a_folder_and_holds_pictures_only_on_request(checkpoint, tmp_path):
    images = [photo(64, 64, seed) for seed in range(10)]
    data = [(torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, seed % 6) for seed, image in enumerate(images)]
    recipe, loader = lowerkit.pretrained(checkpoint("image_classifier"), max_side=64), DataLoader(data, batch_size=4)
    plain = lowerkit.lower(recipe, quantize=Quantize("int8", validation=loader), calibration=loader)
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    shown = lowerkit.lower(recipe, quantize=Quantize("int8", validation=loader, pictures=2), calibration=tmp_path)
    assert plain.buffer == shown.buffer
    assert "<img" not in plain.report.to_html() and b"jpeg" not in pickle.dumps(plain)

    evaluation = plain.report.to_dict()["evaluation"]
    assert evaluation == lowerkit.evaluate(plain, loader, reference=recipe).to_dict()
    assert re.match(r"On 10 images, top-1 is .* and the float model's is .* a change of", str(plain.report))
    stored = lowerkit.Report(json.loads(json.dumps(shown.report.to_dict())))
    pictures = re.findall(r'base64,([^"]*)" alt="image (\d)', stored.to_html())
    assert [f"image {number}" for _, number in pictures] == [one["input"] for one in evaluation["differences"][:2]]
    for encoded, number in pictures:
        picture = Image.open(io.BytesIO(base64.b64decode(encoded, validate=True))).resize((64, 64))
        assert np.abs(np.array(picture, float) - np.array(images[int(number)])).mean() < 5


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:the transcript .* was cut off")
def test_the_methods_of_a_task_share_one_bound(checkpoint):
    clips = [sound(1, seed=seed) for seed in range(3)]
    settings = Quantize("int4", validation=clips, max_drop=1, rounding="nearest")
    facts = lowerkit.lower(lowerkit.pretrained(checkpoint("whisper")), quantize=settings).report.to_dict()
    assert facts["evaluation"]["is_agreement"] and facts["evaluation"]["measures"][0]["value"] <= 1
    assert [one["bound"] for one in facts["quantization"].values()] == ["max_drop=1"] * 2
    assert any("max_drop=1" in layer["reason"] for one in facts["quantization"].values() for layer in one["layers"])


def test_the_command_line_bounds_a_lowering_by_the_tasks_measure(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(10):
        (folder := tmp_path / "val" / LABELS[seed % 2]).mkdir(parents=True, exist_ok=True)
        photo(64, 64, seed).save(folder / f"{seed}.png")
    start = ["lower", str(checkpoint("image_classifier")), "--task", "auto", "--max-side", "64", "-o", "m.pte"]
    bound = ["--validation", "val", "--max-drop", "10", "--pictures", "1"]
    done = CliRunner().invoke(main, [*start, *bound, "-q", "int8-dynamic", "--json"], catch_exceptions=False)
    evaluation = json.loads(done.stdout)["evaluation"]
    assert (evaluation["samples"], evaluation["max_drop"]) == (10, 10) and evaluation["measures"][0]["change"] >= -10
    assert [bool(one["views"]) for one in evaluation["differences"][:2]] == [True, False]
    assert "need --quantize" in CliRunner().invoke(main, [*start, *bound]).output
