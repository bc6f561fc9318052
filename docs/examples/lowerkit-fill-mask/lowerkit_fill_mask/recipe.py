"""The recipe reads the checkpoint. It runs only while a model is lowered."""

from typing import Any

import transformers
from torch import Tensor, nn
from torch.export import Dim

from lowerkit import Method
from lowerkit.tasks import StoredTask
from lowerkit.tasks.recipe import Checkpoint, Difference, Limits, Recipe


class LogitsOfTheGap(nn.Module):
    def __init__(self, model: Any, mask_id: int) -> None:
        super().__init__()
        self.model, self.mask_id = model, mask_id

    def forward(self, ids: Tensor) -> Tensor:
        is_gap = ids[0] == self.mask_id
        assert is_gap.sum() == 1, "the text must have one gap"  # The file makes this check, in an app too.
        return self.model(input_ids=ids).logits[0, is_gap.int().argmax(0, keepdim=True)]


class FillMask(Recipe):
    heads, limits = "MODEL_FOR_MASKED_LM_MAPPING_NAMES", ["max_length"]
    measure, lossy_bound = "largest difference of a score", 0.25

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        model = checkpoint.load_model(transformers.AutoModelForMaskedLM)
        tokenizer = checkpoint.load_part("AutoTokenizer", "a tokenizer")
        length = limits.choose_length(min(model.config.max_position_embeddings, tokenizer.model_max_length), 128)
        files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str().encode()}
        self.stored = StoredTask("fill-mask", checkpoint.public_name, {"max_length": length}, files)
        # The method gets its example inputs from the pipeline, which is run on the first sample.
        module = LogitsOfTheGap(model, tokenizer.mask_token_id).eval()
        self.methods = {"forward": Method(module, dynamic_shapes=({1: Dim("length", max=length)},))}
        self.samples = {"a sentence": f"The cat sat on a {tokenizer.mask_token}."}
        self.original = transformers.pipeline("fill-mask", model, tokenizer=tokenizer, device="cpu")

    def compare(self, handler: Any, given: Any) -> Difference:
        scores = handler.score(given)
        size = max(abs(float(scores[word["token"]]) - word["score"]) for word in self.original(given))
        return Difference(size, bound=1e-3)
