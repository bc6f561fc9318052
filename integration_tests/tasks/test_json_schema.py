"""Text that must fit a JSON schema, from models with random scores. pydantic judges it."""

import json
import string
import sys
from typing import Annotated, Literal

import pytest
import torch
from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import lowerkit
from lowerkit import LowerkitError
from lowerkit.tasks.handler import make_handler
from scripted_chat import END, USER, ScriptedChat, make_byte_tokenizer, make_template


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    kind: Literal["a , b", "東"]
    legs: Annotated[int, Field(ge=0, le=100)] | None


class Owner(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: Annotated[str, Field(max_length=4)]
    code: Annotated[str, Field(pattern="^[A-C]{2}$")]
    pets: Annotated[list[Pet], Field(min_length=1, max_length=2)]


def make_sentencepiece(*, has_bytes):
    pieces = ["▁", "▁{", '▁"', '":', "東", *string.ascii_letters, *string.digits, *string.punctuation]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] * has_bytes
    tokenizer = Tokenizer(models.Unigram([("<pad>", 0), *((piece, -1) for piece in pieces)], 0, has_bytes))
    if has_bytes:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        tokenizer.decoder = decoders.Sequence(steps)
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


TOKENIZERS = {
    "bytes": lambda: make_byte_tokenizer([('"', ":"), ("{", '"')]),
    "byte_fallback": lambda: make_sentencepiece(has_bytes=True),
    "metaspace": lambda: make_sentencepiece(has_bytes=False),
}


@pytest.mark.parametrize("spare_rows", [0, 70, -1])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_any_sampled_text_fits_the_schema(kind, spare_rows):
    run = ScriptedChat(tokenizer=TOKENIZERS[kind](), spare_rows=spare_rows, tidies=True).run
    texts = {run([USER], json_schema=Owner, temperature=1, seed=seed, thinking=False) for seed in range(4)}
    texts.add("".join(run.stream("Say:", json_schema=Owner.model_json_schema())))
    assert len({Owner.model_validate_json(text).model_dump_json() for text in texts}) == 5


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["chat_model", "bart"])
def test_a_checkpoints_rules_and_beams_hold_beside_the_schema(checkpoint, name, beams):
    task = lowerkit.pretrained(checkpoint(name))
    methods = {name: torch.no_grad()(one.module) for name, one in task.methods.items() if hasattr(one, "module")}
    schema = {"type": "array", "prefixItems": [{"enum": ["yes", "no"]}, {"type": "boolean"}], "items": False}
    answer = make_handler(task.stored, methods).run(
        "Hi", json_schema={**schema, "minItems": 2}, num_beams=beams, max_new_tokens=30
    )
    word, switch = json.loads(answer)
    assert word in ("yes", "no") and isinstance(switch, bool) and answer.finish_reason == "end_token"


@pytest.mark.parametrize("markers", [("<idea>", "</idea>"), ("<think>", "</think>"), ("[[", "]]")], ids=str)
@pytest.mark.parametrize("options", [{}, {"thinking": True}], ids=str)
def test_a_model_may_reason_first_and_the_text_is_only_the_json(markers, options):
    tokenizer = make_byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    chat, (opening, closing) = ScriptedChat(make_template(markers=markers), tokenizer), markers
    script = f"{'' if options else opening}Is it {{7}}?\n{closing}\n\n42{END}"
    answer = chat.will_say(script)([USER], json_schema={"type": "integer"}, **options)
    assert (answer, answer.content, answer.reasoning) == ("42", "42", "Is it {7}?")
    assert chat.will_say("42" + END)([USER], json_schema={"type": "integer"}) == "42"


def test_reasoning_that_is_switched_off_stays_off():
    answer = ScriptedChat().will_say("<idea>Hm.</idea>")([USER], json_schema={"const": 1}, thinking=False)
    assert (answer, answer.reasoning) == ("1", None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_new_tokens": 2}, "by max_new_tokens"),
        ({"stop": "5"}, "by a stop string"),
        ({"max_time": 0}, "after the 0 seconds"),
        ({"thinking": True, "max_new_tokens": 9}, "by max_new_tokens"),
    ],
)
def test_a_text_that_is_cut_short_is_refused_though_it_would_parse(options, cause):
    with pytest.raises(LowerkitError, match=f"does not fit json_schema: it was cut short, {cause}"):
        ScriptedChat().will_say("125" + END)([USER], json_schema={"type": "integer"}, **options)


def test_a_whole_value_needs_no_room_for_the_end_token():
    assert ScriptedChat().will_say("[]")([USER], json_schema={"type": "array"}, max_new_tokens=2) == "[]"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ('{"type": "string"}', "must be a dict or a model class of pydantic, not str"),
        ({"type": "strng"}, "Invalid type: strng"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"properties": {"a": {"anyOf": [{"maxLenght": 3}]}}}, "'maxLenght' at #/properties/a/anyOf/0"),
        ({"name": "pet", "schema": {}}, "unknown keyword 'name'"),
        ({"x-guidance": {"lenient": True}}, "unknown keyword 'x-guidance'"),
        ({"$ref": "#/$defs/missing"}, "does not exist"),
        ({"items": {"$ref": "pet.json"}}, "'pet.json', which is never read"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused_by_name(schema, message):
    with pytest.raises(LowerkitError, match=f"json_schema.*{message}"):
        ScriptedChat().run.stream([USER], json_schema=schema)


def test_what_cannot_go_with_a_schema_is_refused(monkeypatch):
    with pytest.raises(LowerkitError, match="no way to call tools"):
        ScriptedChat().run([USER], json_schema={}, tools=[{"name": "now"}])
    with pytest.raises(LowerkitError, match="cannot be continued"):
        ScriptedChat().run([USER, {"role": "assistant", "content": "{"}], json_schema={})
    with pytest.raises(LowerkitError, match="byte-level or SentencePiece"):
        ScriptedChat(tokenizer=Tokenizer(models.WordLevel({"a": 0}, "a"))).run("a", json_schema={})
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(LowerkitError, match=r"needs llguidance: install the extra lowerkit\[tasks\]"):
        ScriptedChat().run([USER], json_schema={})
