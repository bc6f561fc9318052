"""The tasks for which an architecture is lowered, and the fresh inputs on which its program is then checked."""

from dataclasses import dataclass, field

import torch
import transformers
from tiny import VOCABULARY, build, shrink
from torch.export import Dim

import lowerkit


@dataclass
class Forward:
    """A model that is lowered as it is. The first of the calls is the example, and the others are fresh."""

    model: torch.nn.Module
    calls: list
    dynamic_axes: dict = field(default_factory=dict)

    def list_answers(self):
        return [(inputs, self.model(**inputs)) for inputs in self.calls[1:]]

    def lower(self, **settings):
        shapes = {name: self.dynamic_axes.get(name) for name in self.calls[0]} if self.dynamic_axes else None
        return lowerkit.lower(self.model, self.calls[0], dynamic_shapes=shapes, **settings)


@dataclass
class Generating:
    """A model that is lowered with its cache, and compared with itself on the whole text without one."""

    model: torch.nn.Module

    def list_answers(self):
        answers = []
        # Each text starts again at position 0, and the long ones run past a sliding window.
        for lengths in ([5, *[1] * 12], [1, 1, 2], [16, 16, 3, 1, 12, 1]):
            ids = draw_ids(1, sum(lengths))
            logits = self.model(ids, use_cache=False).logits
            for positions in torch.arange(sum(lengths)).split(lengths):
                answers.append(
                    ({"input_ids": ids[:, positions], "cache_position": positions}, logits[:, positions[-1]])
                )
        return answers

    def lower(self, **settings):
        return lowerkit.lower(lowerkit.causal_lm(self.model, 64, max_prompt=16), **settings)


def draw_ids(*shape):
    return torch.randint(4, VOCABULARY - 8, shape)


def _make(auto, kind, settings):
    config = shrink(kind, **settings)
    config.use_cache = config.get_text_config().use_cache = False
    return build(getattr(transformers, f"AutoModel{auto}"), config)


def _draw_texts():
    calls = []
    for batch, length in [(2, 12), (1, 5), (3, 33), (4, 64)]:
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[1:, length // 2 :] = 0
        calls.append({"input_ids": draw_ids(batch, length), "attention_mask": mask})
    return calls, {name: {0: Dim("batch", max=4), 1: Dim("length", max=64)} for name in calls[0]}


def generate_text(kind, **settings):
    return Generating(build(transformers.AutoModelForCausalLM, shrink(kind, **settings)))


def encode_text(kind, auto="ForSequenceClassification", **settings):
    return Forward(_make(auto, kind, settings), *_draw_texts())


def translate(kind, **settings):
    lengths = [(12, 3), (5, 1), (33, 7), (64, 16)]
    calls = [{"input_ids": draw_ids(1, source), "decoder_input_ids": draw_ids(1, target)} for source, target in lengths]
    axes = {"input_ids": {1: Dim("source", max=64)}, "decoder_input_ids": {1: Dim("target", max=16)}}
    return Forward(_make("ForSeq2SeqLM", kind, settings), calls, axes)


def see(kind, auto="ForImageClassification", shape=(1, 3, 64, 64), **settings):
    return Forward(_make(auto, kind, settings), [{"pixel_values": torch.randn(shape)} for _ in range(3)])


def hear(kind, auto="ForCTC", features=None, decodes=False, fixed=None, **settings):
    """The input is a wave, or else frames of so many `features`. Its length is dynamic, unless its shape is `fixed`."""
    model = _make(auto, kind, settings)
    name = model.main_input_name
    lengths, axis = [2000, 1203, 3111, 4000], Dim("samples", min=1200, max=4000)
    if features:
        lengths, axis = [80, 41, 133, 200], Dim("frames", min=32, max=200)
    shapes = [fixed or ((1, length, features) if features else (1, length)) for length in lengths]
    calls, axes = [{name: torch.randn(shape)} for shape in shapes], {} if fixed else {name: {1: axis}}
    if decodes:
        calls = [call | {"decoder_input_ids": draw_ids(1, n)} for call, n in zip(calls, (3, 1, 7, 16), strict=True)]
        axes["decoder_input_ids"] = {1: Dim("tokens", max=16)}
    return Forward(model, calls, axes)


def speak(kind, auto="ForTextToWaveform", **settings):
    model = _make(auto, kind, settings | {"vocab_size": VOCABULARY})
    return Forward(model, [{"input_ids": draw_ids(1, 12)} for _ in range(3)])


def match_text_and_image(kind, auto="", **settings):
    calls, axes = _draw_texts()
    return Forward(_make(auto, kind, settings), [x | {"pixel_values": torch.randn(1, 3, 64, 64)} for x in calls], axes)


def describe_image(kind, image_tokens=16, shape=(1, 3, 64, 64), marks_prefix=False, **settings):
    """The prompt has so many places for the image, which hold the last token of the vocabulary."""
    calls = [{"input_ids": draw_ids(1, image_tokens + 6), "pixel_values": torch.randn(shape)} for _ in range(3)]
    for call in calls:
        call["input_ids"][:, 2 : 2 + image_tokens] = VOCABULARY - 1
        if marks_prefix:
            call["token_type_ids"] = (torch.arange(image_tokens + 6) > image_tokens + 3).long().unsqueeze(0)
    return Forward(_make("ForImageTextToText", kind, settings), calls)
