"""Drafts by prompt lookup: the text is that of transformers, and takes fewer calls to the model."""

import copy
import json
import random
from dataclasses import replace

import pytest
import torch
import transformers as hf

import checkpoints
import lowerkit
from bare_app import BareApp
from harness import Fn, Linked
from lowerkit import LowerkitError, Method
from lowerkit import assembly as asm
from lowerkit.passes import kv_cache
from lowerkit.report.fallbacks import list_fallbacks
from lowerkit.tasks.app import drafts as routine_drafts
from lowerkit.tasks.app.decoding import RoutineDecoder
from lowerkit.tasks.generation.drafts import DRAFT_MARK, KEY_BLOCK, find_draft
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.huggingface.generation_config import take_settings
from lowerkit.tasks.pipeline import Pipeline
from lowerkit.tasks.stored import GENERATION_CONFIG, read_task

TOKENS = asm.Parameter("tokens", torch.int32, ["n"], [40])
PROMPT = "abcabcabbcabcacbabca"
# With these settings the tiny model writes only a, b and c. So many a draft is right, and many are wrong.
A, B, C, END = 64, 65, 66, 257
THREE_LETTERS = {"suppress_tokens": [token for token in range(259) if token not in (A, B, C, END)]}
CONFIG = {"eos_token_id": END, "max_new_tokens": 60, "min_new_tokens": 40, "repetition_penalty": 1.0, **THREE_LETTERS}


def ints(tokens):
    return torch.tensor(tokens, dtype=torch.int32)


@pytest.fixture(scope="module")
def find_in_routine():
    def find(tokens, most):
        return routine_drafts.find_draft(tokens, most.item())

    routine = asm.Routine(find, [TOKENS, asm.Parameter("most", torch.int32, [1])])
    runner = lowerkit.load(asm.write_program({"forward": routine}))
    return lambda tokens, most: runner(ints(tokens), ints([most])).tolist()


@pytest.mark.parametrize(
    ("text", "most", "wanted"),
    [
        ("a", 7, ""),
        ("abcd", 7, ""),
        ("abxyab", 7, ""),
        ("abcxyabc", 7, "x"),
        ("---abcdexyzwabcde", 7, "xyz"),
        ("---abcdexyzwabcde", 2, "xy"),
        ("abcxabcyabc", 7, "y"),
        ("---zabcxyabcwzabc", 7, "xy"),
        ("aaaaaa", 7, "a"),
        ("-abcdefgXYabcdefg", 7, "XYabc"),
        ("abcdefgXabcdefg", 7, "X"),  # A second token would begin a block.
        ("abcdefgXYabcdefg", 7, ""),
    ],
)
def test_a_draft_follows_the_longest_match(find_in_routine, text, most, wanted):
    tokens = list(text.encode())
    assert find_draft(tokens, most) == find_in_routine(tokens, most) == list(wanted.encode())


def test_run_finds_the_drafts_of_the_pipeline(find_in_routine):
    generator = random.Random(0)
    for _ in range(300):
        tokens, most = generator.choices(range(2), k=generator.randint(1, 40)), generator.randint(1, 7)
        assert find_in_routine(tokens, most) == find_draft(tokens, most)


@pytest.fixture(scope="module")
def task(checkpoint):
    return lowerkit.pretrained(checkpoint("chat_model"))


def watch(task, **settings):
    """Return a pipeline on the PyTorch module, transformers' settings, and the list that gets each call's inputs."""
    config, calls = hf.GenerationConfig(**CONFIG | settings), []
    files = {**task.stored.files, GENERATION_CONFIG: json.dumps(take_settings(copy.copy(config))).encode()}

    @torch.no_grad()
    def forward(ids, positions):
        calls.append((ids[0].tolist(), positions.tolist()))
        return task.methods["forward"].module(ids, positions)

    return Pipeline(make_handler(replace(task.stored, files=files), {"forward": forward})), config, calls


def ask_transformers(task, config, prompt=PROMPT):
    inputs = task._tokenizer(prompt, return_tensors="pt")
    [ids] = task._model.generate(**inputs, generation_config=config, tokenizer=task._tokenizer)
    return task._tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 6},
        {"sequence_bias": [[[A, B], 9.0], [[B, C], 9.0], [[C, A], 9.0]], "stop_strings": ["abcabcabc"]},
        {"sequence_bias": [[[A, B], 9.0], [[B, C], 9.0], [[C, A], 9.0], [[B, END], 99.0]]},
        {"max_new_tokens": 29, "min_new_tokens": 0, "forced_eos_token_id": END, "bad_words_ids": [[C, C]]},
        {"max_new_tokens": 96 - 21, "min_new_tokens": 96 - 21},  # This fills the cache.
    ],
    ids=lambda settings: " ".join(settings),
)
def test_the_text_is_that_of_transformers_and_takes_fewer_calls(task, settings):
    counts = []
    for most in (0, 1, None):
        run, config, calls = watch(task, **settings)
        assert run(PROMPT, max_draft_tokens=most) == ask_transformers(task, config)
        assert most is None or max(len(ids) for ids, _ in calls[1:]) == most + 1
        counts.append(len(calls))
    assert max(counts[1:]) < counts[0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0, "top_k": 2, "seed": 3},
        {"stop": "cccc"},
        {"json_schema": {"const": ["abcabcabd", "abcabcabd"]}, "min_new_tokens": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_pieces_are_those_without_drafts(task, options):
    run, _, calls = watch(task, **({"suppress_tokens": None} if "json_schema" in options else {}))
    without = run.stream(PROMPT, **options, max_new_tokens=50, max_draft_tokens=0)
    wanted = list(without), without.finish_reason
    assert all(max(ids) < DRAFT_MARK for ids, _ in calls)
    pieces = run.stream(PROMPT, **options, max_new_tokens=50)
    assert (list(pieces), pieces.finish_reason) == wanted
    assert any(max(ids) >= DRAFT_MARK for ids, _ in calls)


def test_two_texts_that_take_turns_do_not_get_each_others_logits(task):
    run, config, _ = watch(task, max_new_tokens=20, min_new_tokens=20)
    prompts = [PROMPT, PROMPT + "c"]
    pairs = list(zip(*(run.stream(prompt, max_new_tokens=20) for prompt in prompts), strict=True))
    assert list(map("".join, zip(*pairs, strict=True))) == [ask_transformers(task, config, one) for one in prompts]


def test_run_makes_no_call_while_the_text_follows_its_draft():
    def forward(module, ids, positions):
        """Each row has the number of calls so far, and the position of its token."""
        rows = ((ids >= DRAFT_MARK).sum() + 1).item()
        torch._check(rows >= 1)
        torch._check(rows <= 8)
        return (100 * module.calls.add_(1) + positions[-1] + 1 - rows + torch.arange(rows))[:, None]

    def predict(tokens):
        settings = {"cache_length": 40, "max_tokens_per_call": 8, "cache_can_go_back": True, "longest_step_back": None}
        return RoutineDecoder({"decoder": "forward", **settings}).predict(tokens, asm.variable(7))

    count, example = torch.export.Dim("count", max=8), (torch.zeros(1, 3).long(), torch.arange(3))
    method = Method(
        Fn(forward, calls=torch.nn.Buffer(torch.zeros(1))), example, dynamic_shapes=(({1: count}, {0: count}),)
    )
    linked = Linked({"forward": method}, {"predict": asm.Routine(predict, [TOKENS])})
    call = lowerkit.load(lowerkit.lower(linked, backends=[], verify=False).buffer)["predict"]
    # The prompt takes two calls. The next one drafts "efg", of which the last is wrong.
    texts = [b"abcdefghabc", b"abcdefghabcd", b"abcdefghabcde", b"abcdefghabcdef", b"abcdefghabcdeX"]
    assert [int(call(ints(list(text)))) for text in texts] == [210, 311, 312, 313, 413]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "top_k": 2, "seed": 5}], ids=["greedy", "sampled"])
def test_run_writes_the_same_with_drafts_and_without(lowered, options):
    task = lowered("chat_model")
    app, options = BareApp(task.path), {"reset": 1, "repetition_penalty": 0.5, "max_new_tokens": 70, **options}
    assert app.defaults["max_draft_tokens"] == 7 and app.option_names[-1] == "max_draft_tokens"
    pieces = list(app.stream(PROMPT, **options))
    assert pieces == list(app.stream(PROMPT, **options, max_draft_tokens=0))
    assert pieces == list(app.stream(PROMPT, **options, max_draft_tokens=99))
    tokens = list("".join(pieces).encode())
    assert sum(bool(find_draft(tokens[:length], 7)) for length in range(1, len(tokens))) > 5  # It repeats itself.
    if "seed" not in options:
        generate = hf.pipeline("text-generation", str(task.folder), do_sample=False, repetition_penalty=0.5)
        room = 96 - len(
            generate.tokenizer.apply_chat_template(
                chat := [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_dict=False
            )
        )
        [wanted] = generate(chat, max_new_tokens=room)
        assert "".join(pieces) == wanted["generated_text"][-1]["content"]
    with pytest.raises(RuntimeError):
        app.write(PROMPT, max_draft_tokens=-1)


def test_forward_gives_one_row_and_one_more_for_each_token_of_a_draft(lowered):
    task = lowered("chat_model")
    forward, ids = lowerkit.load(task.path), torch.arange(10, 22)[None]
    [wanted] = hf.AutoModelForCausalLM.from_pretrained(task.folder)(ids).logits
    for drafted in (0, 1, 7):
        marked = ids + DRAFT_MARK * (torch.arange(12) >= 12 - drafted)
        torch.testing.assert_close(forward(marked, torch.arange(12)), wanted[11 - drafted :], atol=1e-4, rtol=1e-4)
    assert not {"linear", "addmm", "mm"} & {fallback.name for fallback in list_fallbacks(task.facts)}


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ([1], "follow at least one token"),
        ([0, 1, 0], "must end a call"),
        ([0] + [1] * 8, "at most 7 tokens"),
        ([0, 2], "outside the vocabulary"),
    ],
)
def test_the_file_refuses_a_bad_draft(lowered, marks, message):
    with pytest.raises(LowerkitError, match=message):
        lowerkit.load(lowered("chat_model").path)(5 + DRAFT_MARK * torch.tensor([marks]), torch.arange(len(marks)))


def test_a_backend_without_sizes_from_data_keeps_the_head_and_gets_no_drafts(checkpoint):
    task = lowerkit.pretrained(checkpoint("plain_language_model"))
    program = lowerkit.lower(task, backends=["coreml"])
    assert "max_draft_tokens" not in read_task(program.buffer, "").settings
    assert not {"linear", "addmm", "mm"} & {fallback.name for fallback in list_fallbacks(program.report.to_dict())}
    assert "max_draft_tokens" in task.stored.settings  # It can still be lowered for another backend.


@pytest.mark.filterwarnings("ignore::lowerkit.LowerkitWarning")
@pytest.mark.parametrize("mode", ["int4", "int8"])
def test_quantization_still_sees_the_logits_of_every_token(task, mode):
    facts = lowerkit.lower(task, quantize=mode).report.to_dict()
    quantization = facts["quantization"]["forward"]
    assert quantization["logits"]["output"]["rows"] == 768
    [head] = [layer for layer in quantization["layers"] if layer["module"].endswith("lm_head")]
    assert head["precision"] in ("int4", "int8-dynamic")
    assert not {"linear", "addmm", "mm"} & {fallback.name for fallback in list_fallbacks(facts)}


@pytest.mark.slow
def test_a_cache_that_keeps_only_a_window_serves_drafts_and_texts_that_go_far_back(checkpoint, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "num_key_value_heads": 1, "initializer_range": 0.3, **checkpoints.SIZES}
    model = hf.MistralForCausalLM(hf.MistralConfig(sliding_window=9, **sizes)).eval()
    model.generation_config.update(**CONFIG)
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint("plain_language_model"))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    task = lowerkit.pretrained(tmp_path, max_length=2100)
    assert (task.stored.settings["longest_step_back"], task.stored.settings["max_draft_tokens"]) == (256, 7)
    pte = lowerkit.lower(task).buffer
    run, app = lowerkit.pipeline(pte), BareApp(pte)
    for prompt in (PROMPT * 30, PROMPT * 29 + "c", PROMPT * 2 + "b"):
        wanted = ask_transformers(task, hf.GenerationConfig(**CONFIG), prompt)
        assert run(prompt, max_new_tokens=60) == app.write(prompt) == wanted


def test_drafts_end_where_the_used_part_of_the_cache_grows():
    """Otherwise attention would add up a draft's scores in another order than those of single tokens."""
    assert KEY_BLOCK == kv_cache._BLOCK
