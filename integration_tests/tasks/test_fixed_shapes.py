"""Text tasks on backends that take only some lengths, to which the file pads."""

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer

import lowerkit
from bare_app import BareApp
from harness import ops_on
from lowerkit import LowerkitError

TEXTS = ["a cat", "the dog ran to the house and the cat sat on the mat " * 2]


def lower(folder, backend):
    program = lowerkit.lower(lowerkit.pretrained(folder, max_length=32), backends=[backend, "xnnpack"])
    facts = program.report.to_dict()
    assert (facts["verification"]["status"], facts["verification"]["demoted"]) == ("passed", [])
    assert facts["task"]["app"]["compared"] and not facts["task"]["warning"]
    assert not {"linear", "scaled_dot_product_attention"} & {*ops_on(program, "xnnpack"), *ops_on(program, "portable")}
    return program


@pytest.mark.parametrize("lengths", [None, [8, 32]], ids=["the limit", "two lengths"])
def test_an_embedder_runs_on_qualcomms_npu(checkpoint, lengths):
    qnn = lowerkit.backend("qnn", enumerated_shapes=lengths and {"length": lengths})
    app = BareApp(bytes(lower(checkpoint("embedder"), qnn).buffer))
    library = SentenceTransformer(str(checkpoint("embedder")))
    library.max_seq_length = 32
    wanted = library.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(torch.stack([app.run(text)[0] for text in TEXTS]), wanted, rtol=0, atol=5e-3)


@pytest.mark.parametrize("name", ["tagger", pytest.param("reranker", marks=pytest.mark.long)])
def test_a_model_without_a_mask_gets_one_for_core_mls_enumerated_lengths(checkpoint, name):
    coreml = lowerkit.backend("coreml", enumerated_shapes={"length": [8, 32]}, precision="float32")
    checks = lower(checkpoint(name), coreml).report.to_dict()["task"]["checks"]
    assert checks and all(check["difference"] <= 1e-3 for check in checks)


def test_lengths_that_stop_short_of_the_limit_are_refused(checkpoint):
    with pytest.raises(LowerkitError, match="List 32 too, or give the task max_length=16"):
        lower(checkpoint("embedder"), lowerkit.backend("qnn", enumerated_shapes={"length": [8, 16]}))


def test_a_model_that_reads_its_padding_is_refused(checkpoint, tmp_path):
    """Without a padding token, a decoder classifies by its last position."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint("text_classifier"))
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, n_positions=32)
    hf.GPT2ForSequenceClassification(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(LowerkitError, match="padding changes this model's result"):
        lower(tmp_path, "qnn")
