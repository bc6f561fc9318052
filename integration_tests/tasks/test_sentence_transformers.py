"""Checkpoints that sentence-transformers saves, against its own results. Most need no lowering to show them."""

import json
import shutil
import sys

import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn

import lowerkit
from lowerkit import LowerkitError, LowerkitWarning
from lowerkit.tasks.handler import make_handler
from lowerkit.tasks.huggingface.sentences.pooling import Dense
from lowerkit.tasks.pipeline import Pipeline

TEXTS = ["The cat sat.", "A dog, a fox!", "cat"]
PAIRS = [("the cat?", text) for text in TEXTS]
PROMPTS = {"prompts": {"query": "ask the cat ", "document": "a "}, "default_prompt_name": "document"}
GENERAL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture
def save(checkpoint, tmp_path):
    """Return a function that saves a tiny encoder with further modules, and returns what it saved."""
    torch.manual_seed(0)

    def save(*layers, kind=SentenceTransformer, **settings):
        model = kind(modules=[modules.Transformer(str(checkpoint("embedder"))), *layers], device="cpu", **settings)
        model.save(str(tmp_path), create_model_card=False)
        return model

    return save


def in_pytorch(task):
    """Return the task's pipeline on its PyTorch module."""
    return Pipeline(make_handler(task.stored, {"forward": task.methods["forward"].module}))


def edit(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def assert_same_embeddings(run, original, **options):
    wanted = original.encode(TEXTS, convert_to_tensor=True, **options)
    torch.testing.assert_close(run(TEXTS, **options), wanted, atol=1e-4, rtol=1e-4)


def assert_same_scores(run, original, **options):
    wanted = original.predict(PAIRS, convert_to_tensor=True, **options).reshape(len(PAIRS), -1)
    found = [sorted(one, key=lambda entry: entry["label"]) for one in run(PAIRS, top_k=None, **options)]
    torch.testing.assert_close(torch.tensor([[entry["score"] for entry in one] for one in found]), wanted)


def test_a_program_follows_prompts_a_residual_and_a_shorter_width(save, tmp_path):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=False)
    layers = [modules.Dense(6 * 32, 16, use_residual=True), modules.Dense(16, 16, False, nn.ELU(), use_residual=True)]
    layers += [modules.LayerNorm(16), modules.Dropout(), modules.Normalize()]
    original = save(pooling, *layers, truncate_dim=8, similarity_fn_name="dot", **PROMPTS)
    task = lowerkit.pretrained(tmp_path)
    program = lowerkit.lower(task)
    facts, run = program.report.to_dict(), lowerkit.pipeline(program.buffer)
    assert facts["task"]["reference"] == "sentence-transformers" and facts["delegated_share"] > 0.9
    assert task.stored.settings["similarity"] == "dot"
    for name in (None, "query", "document"):
        assert_same_embeddings(run, original, prompt_name=name)
    with pytest.raises(LowerkitError, match=r"no prompt with the name 'Query'. It has: query, document"):
        run("a", prompt_name="Query")


def test_the_check_sees_a_fault_in_the_head(save, tmp_path, monkeypatch):
    save(modules.Pooling(32), modules.Dense(32, 32, use_residual=True))
    monkeypatch.setattr(Dense, "forward", lambda self, rows: self.linear(rows).tanh())
    task = lowerkit.pretrained(tmp_path)
    assert task.compare(in_pytorch(task)._handler, "the cat").size > 0.1


def test_without_sentence_transformers_the_check_says_what_it_is(save, tmp_path, monkeypatch):
    original = save(modules.Pooling(32, include_prompt=False), **PROMPTS)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    task = lowerkit.pretrained(tmp_path)
    assert task.reference == "transformers and lowerkit's own head"
    assert task.compare(in_pytorch(task)._handler, TEXTS).size < 1e-5
    assert_same_embeddings(in_pytorch(task), original, prompt_name="query")


def test_lower_case_is_in_the_stored_tokenizer(save, tmp_path):
    save(modules.Pooling(32))
    edit(tmp_path / "tokenizer_config.json", do_lower_case=False)
    (tmp_path / TRANSFORMER).unlink()
    edit(tmp_path / "sentence_roberta_config.json", do_lower_case=True, max_seq_length=20)
    task = lowerkit.pretrained(tmp_path)
    assert b'"Lowercase"' in task.stored.files["tokenizer.json"] and task.stored.settings["max_length"] == 20
    assert_same_embeddings(in_pytorch(task), SentenceTransformer(str(tmp_path)))


def test_the_length_in_the_tokenizer_is_followed_as_far_as_memory_allows(save, tmp_path):
    save(modules.Pooling(32))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.LlamaModel(hf.LlamaConfig(vocab_size=64, max_position_embeddings=32768, **sizes)).save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", model_max_length=2048)
    settings = lowerkit.pretrained(tmp_path).stored.settings
    assert (settings["max_length"], settings["max_batch"]) == (2048, 2)
    edit(tmp_path / "tokenizer_config.json", model_max_length=131072)
    with pytest.warns(LowerkitWarning, match="reads up to 32,768 tokens.* takes 512.* Set max_length"):
        assert lowerkit.pretrained(tmp_path).stored.settings["max_length"] == 512
    assert lowerkit.pretrained(tmp_path, max_length=8192).stored.settings["max_batch"] == 1


@pytest.mark.parametrize(("width", "activation"), [(1, None), (3, None), (2, nn.Tanh())])
def test_a_pooled_cross_encoder_reads_both_texts_together(save, tmp_path, width, activation):
    scorer = modules.Dense(32, width, activation_function=None, module_output_name="scores")
    original = save(modules.Pooling(32), scorer, kind=CrossEncoder, activation_fn=activation, **PROMPTS)
    task = lowerkit.pretrained(tmp_path)
    run = in_pytorch(task)
    assert (run.task, task.reference) == ("text-classification", "sentence-transformers")
    assert_same_scores(run, original)
    assert_same_scores(run, original, prompt_name="query")
    assert task.compare(run._handler, PAIRS[0]).size < 1e-5
    assert task.compare(run._handler, "a single text").size < 1e-5
    with pytest.raises(LowerkitError, match="Give a pair as a tuple"):
        run(list(PAIRS[0]))
    with pytest.raises(LowerkitError, match="is CrossEncoder, and this task needs a SentenceTransformer"):
        lowerkit.pretrained(tmp_path, "embedding")


@pytest.mark.parametrize(
    "stored",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Softplus", "version": "4.1.0"}},
        None,
    ],
)
def test_a_classifier_that_is_a_cross_encoder_has_its_own_activation(checkpoint, tmp_path, stored):
    if stored:
        shutil.copytree(checkpoint("reranker"), tmp_path, dirs_exist_ok=True)
        edit(tmp_path / "config.json", **stored)
    else:
        CrossEncoder(str(checkpoint("reranker")), activation_fn=nn.Identity()).save(str(tmp_path), None, False)
    assert_same_scores(in_pytorch(lowerkit.pretrained(tmp_path)), CrossEncoder(str(tmp_path)))


def test_layers_that_are_to_keep_their_precision_are_not_quantized(save, tmp_path):
    scorer, names = modules.Dense(32, 1, module_output_name="scores"), ["0.model.pooler.dense", "2.linear"]
    save(modules.Pooling(32), scorer, kind=CrossEncoder, keep_in_fp32_modules=names)
    task = lowerkit.pretrained(tmp_path)
    module = task.methods["forward"].module
    assert task.in_float == [module.pooling, module.model.pooler.dense, module.head[0].linear]


TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        (GENERAL, {"whitening": True}, "has the setting whitening"),
        (GENERAL, {"model_type": "SparseEncoder"}, "model_type .* is SparseEncoder"),
        (GENERAL, {"default_prompt_name": "title"}, "default_prompt_name .* is 'title'"),
        (GENERAL, {"truncate_dim": 0}, "truncate_dim must be"),
        (TRANSFORMER, {"layer": 3}, "has the setting layer"),
        (TRANSFORMER, {"query_length": 8}, "sets query_length to 8"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 8}}}, "sets processing_kwargs"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 0}}, "sets config_args"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "sets transformer_task"),
        (TRANSFORMER, {"modality_config": {"text": TEXT, "message": TEXT}}, "into a chat template"),
        (TRANSFORMER, {"modality_config": {"text": TEXT | {"method": "encode"}}}, "sets modality_config"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "has the setting pooling_mode_median"),
        ("2_Dense/config.json", {"scale": 2}, "has the setting scale"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "has the activation mine.Tanh"),
        ("2_Dense/config.json", {"module_output_name": "other"}, "sets module_input_name"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "sets module_input_name"),
        ("3_Normalize/config.json", {"module_output_name": "other"}, "does not have the module_output_name"),
        ("adapter_config.json", {}, "has an adapter_config.json"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(save, tmp_path, file, settings, message):
    save(modules.Pooling(32), modules.Dense(32, 8), modules.Normalize())
    edit(tmp_path / file, **settings)
    with pytest.raises(LowerkitError, match=message):
        lowerkit.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("mine.Pooling", "needs code of its own, mine.Pooling"), ("sentence_transformers.models.LSTM", "has a LSTM")],
)
def test_a_module_that_is_not_known_is_refused(save, tmp_path, kind, message):
    save(modules.Pooling(32))
    transformer, pooling = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([transformer, pooling | {"type": kind}]))
    with pytest.raises(LowerkitError, match=message):
        lowerkit.pretrained(tmp_path)
