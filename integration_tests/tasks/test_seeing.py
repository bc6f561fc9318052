"""Embeddings, zero-shot labels, texts and depths for images, in Python and as an app gets them."""

import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from PIL import Image

import checkpoints
import lowerkit
from bare_app import BareApp, as_tensor
from lowerkit import LowerkitError
from lowerkit.cli.main import main
from lowerkit.tasks.huggingface.inputs.text_input import store_tokenizer
from lowerkit.tasks.tokenization.comparison import compile_tokenizer

PHOTO = checkpoints.photo()
PIXELS = torch.from_numpy(np.array(PHOTO))
LABELS = ["a cat", "the sea", "東京"]


def assert_near(got, wanted, share=0.02):
    got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
    assert got.shape == wanted.shape and (got - wanted).norm() <= share * wanted.norm()


def assert_embeds_as_transformers(path, name):
    wanted = hf.pipeline("image-feature-extraction", str(name), pool=True)(PHOTO)
    run = lowerkit.pipeline(path)
    assert run.task == "image-feature-extraction"
    assert_near(run(PHOTO), wanted)
    assert_near(BareApp(path).run(PIXELS)[0], wanted[0])


def test_an_encoder_of_images_embeds(lowered):
    assert_embeds_as_transformers(lowered("image_embedder").path, lowered("image_embedder").folder)


def test_clips_half_for_images_embeds_in_the_space_of_the_texts(in_pytorch, checkpoint):
    folder = checkpoint("clip_for_images")
    model, processor = (
        kind.from_pretrained(folder) for kind in (hf.CLIPVisionModelWithProjection, hf.AutoImageProcessor)
    )
    assert_near(in_pytorch("clip_for_images")(PHOTO), model(**processor(PHOTO, return_tensors="pt")).image_embeds)


def test_a_processor_that_gives_patches_is_refused(checkpoint, tmp_path):
    shutil.copytree(checkpoint("image_embedder"), tmp_path, dirs_exist_ok=True)
    hf.Siglip2ImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(LowerkitError, match="cuts an image into patches"):
        lowerkit.pretrained(tmp_path)


@pytest.mark.long
def test_dinov2_embeds(tmp_path):
    lowerkit.lower(lowerkit.pretrained("facebook/dinov2-small")).save(tmp_path / "dinov2.pte")
    assert_embeds_as_transformers(tmp_path / "dinov2.pte", "facebook/dinov2-small")


@pytest.mark.parametrize("name", ["clip", pytest.param("siglip", marks=pytest.mark.long)])
def test_labels_for_an_image_and_one_space_for_images_and_texts(lowered, name):
    task = lowered(name)
    app, library = BareApp(task.path), hf.pipeline("zero-shot-image-classification", str(task.folder))
    for labels in (LABELS, LABELS, LABELS[:0:-1]):  # The second call finds the labels kept, and the third has others.
        wanted = {one["label"]: one["score"] for one in library(PHOTO, candidate_labels=labels)}
        got = {one["label"]: one["score"] for one in task.run(PHOTO, candidate_labels=labels)}
        in_app = dict(zip(labels, app.run(PIXELS, candidate_labels="\n".join(labels))[0].tolist(), strict=True))
        assert got == pytest.approx(wanted, abs=0.02) and in_app == pytest.approx(got, abs=1e-4)
    tokens = library.tokenizer(["A cat"], padding=name == "siglip" and "max_length", return_tensors="pt")
    with torch.no_grad():
        outputs = library.model(**tokens, **library.image_processor(PHOTO, return_tensors="pt"))
    assert_near(task.run(PHOTO), outputs.image_embeds)
    assert_near(task.run({"text": "A cat"}), outputs.text_embeds, 1e-4)
    assert_near(app.call("embed_text", as_tensor("A cat"))[0], outputs.text_embeds[0], 1e-4)


@pytest.mark.parametrize(
    "name", ["trocr", *(pytest.param(one, marks=pytest.mark.long) for one in ("blip", "vit_gpt2"))]
)
def test_the_text_for_an_image_is_that_of_transformers(lowered, name):
    """The photos have the model's size, so no pixel is rounded otherwise."""
    task = lowered(name)
    kinds = (hf.AutoModelForImageTextToText, hf.AutoImageProcessor, hf.AutoTokenizer)
    (model, processor, tokenizer), app = (kind.from_pretrained(task.folder) for kind in kinds), BareApp(task.path)
    texts = set()
    for photo in (checkpoints.photo(32, 32, seed) for seed in range(3)):
        ids = model.generate(**processor(photo, return_tensors="pt"), max_new_tokens=12)
        texts.add(wanted := tokenizer.decode(ids[0], skip_special_tokens=True))
        assert task.run(photo, max_new_tokens=12) == wanted
        assert app.write(torch.from_numpy(np.array(photo)), max_new_tokens=12) == wanted
    assert len(texts) > 1


def test_keys_and_values_that_one_layer_makes_are_kept_for_the_whole_text(checkpoint):
    decoder = lowerkit.pretrained(checkpoint("vit_gpt2")).methods["text_decoder"].module
    assert sum(name.startswith("projected") for name, _ in decoder.named_buffers()) == 4


@pytest.mark.parametrize("size", [(160, 120), (50, 110), (40, 40)])
def test_a_map_of_depths_has_the_size_of_the_photo(lowered, size):
    task, photo = lowered("depth_anything", max_side=256), checkpoints.photo(*size)
    wanted, got = hf.pipeline("depth-estimation", str(task.folder))(photo), task.run(photo)
    assert_near(got["predicted_depth"], wanted["predicted_depth"])
    assert_near(np.asarray(got["depth"], float), np.asarray(wanted["depth"], float))
    assert_near(BareApp(task.path).run(torch.from_numpy(np.array(photo)))[0], wanted["predicted_depth"])
    with pytest.raises(LowerkitError, match="too narrow"):
        task.run(checkpoints.photo(256, 24))


@pytest.mark.long
def test_depth_anything_of_its_real_size_is_not_planned_for_a_photo_that_is_both_tall_and_wide(tmp_path):
    hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig()).save_pretrained(tmp_path)
    processor = hf.DPTImageProcessor(size={"height": 518, "width": 518}, keep_aspect_ratio=True, ensure_multiple_of=14)
    processor.save_pretrained(tmp_path)
    program = lowerkit.lower(lowerkit.pretrained(tmp_path), verify=False)
    assert program.report.to_dict()["methods"]["forward"]["arena_bytes"] < 300e6
    for size in [(1554, 518), (518, 1554)]:
        assert program(torch.zeros(*size, 3, dtype=torch.uint8)).shape == size


def test_run_draws_depths_and_refuses_a_task_without_a_picture(lowered, tmp_path):
    PHOTO.save(photo := tmp_path / "photo.png")
    depths = lowered("depth_anything", max_side=256)
    done = CliRunner().invoke(main, ["run", str(depths.path), str(photo), "-o", str(tmp_path / "map.PNG")])
    assert done.exit_code == 0 and Image.open(tmp_path / "map.PNG").tobytes() == depths.run(PHOTO)["depth"].tobytes()
    done = CliRunner().invoke(main, ["run", str(lowered("clip").path), str(photo), "-o", str(tmp_path / "no.png")])
    assert "has no picture" in done.output and not (tmp_path / "no.png").exists()


@pytest.mark.parametrize(("name", "options"), [("segformer", []), ("detr", ["--threshold", "0"])])
def test_run_draws_masks_and_boxes_over_the_photo(lowered, tmp_path, name, options):
    PHOTO.save(photo := tmp_path / "photo.png")
    done = CliRunner().invoke(
        main, ["run", str(lowered(name, max_side=400).path), str(photo), "-o", str(tmp_path / "map.png"), *options]
    )
    changed = (np.asarray(Image.open(tmp_path / "map.png")) != np.asarray(PHOTO)).any(-1).mean()
    assert done.exit_code == 0 and (changed > 0.99 if name == "segformer" else 0.01 < changed < 0.6)


def test_a_checkpoint_without_a_task_is_told_what_it_seems_to_be(tmp_path):
    hf.BarkConfig(architectures=["BarkModel"]).save_pretrained(tmp_path)
    with pytest.raises(LowerkitError, match=r"is a BarkModel, .* seems to be a model for text to waveform"):
        lowerkit.pretrained(tmp_path)
    with pytest.raises(LowerkitError, match="cannot do embedding"):
        lowerkit.pretrained(tmp_path, "embedding")


def test_the_first_siglip_has_its_tokenizer_in_the_file(tmp_path):
    checkpoints.train_sentencepiece(tmp_path / "spiece.model", checkpoints.ENGLISH.lower())
    tokenizer = hf.SiglipTokenizer(str(tmp_path / "spiece.model"))
    backend = compile_tokenizer(store_tokenizer(tokenizer)["tokenizer.json"], splits_special_tokens=False).backend
    for text in ("A photo of THE cat.", "  the  [sea]'s-end\n", "", "?!", "((a) b", "東京 ﬁ"):
        assert backend.encode(text).ids == tokenizer(text)["input_ids"]


@pytest.mark.long
@pytest.mark.parametrize(("mode", "methods"), [("int8", {"forward"}), ("int8-dynamic", {"forward", "text_encoder"})])
def test_clips_text_encoder_takes_only_a_mode_that_needs_no_calibration(checkpoint, mode, methods):
    photos = [checkpoints.photo(seed=seed) for seed in range(4)]
    program = lowerkit.lower(lowerkit.pretrained(checkpoint("clip"), max_side=256), quantize=mode, calibration=photos)
    facts = program.report.to_dict()
    assert (set(facts["quantization"]), facts["task"]["warning"], facts["verification"]["demoted"]) == (methods, "", [])
