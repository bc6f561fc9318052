"""Lower a sentence encoder for any batch size and length, print the report, and save minilm.pte."""

from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import lowerkit

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model = AutoModel.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)

example = tokenizer(["A cat.", "The quick brown fox jumps."], padding=True, return_tensors="pt")
axes = {0: Dim("batch", max=8), 1: Dim("length", max=128)}
program = lowerkit.lower(model, example, dynamic_shapes=dict.fromkeys(example, axes))
print(program.report)
program.save("minilm.pte")

encoder = lowerkit.load("minilm.pte")
output = encoder(**tokenizer(["Where is the station?"], return_tensors="pt"))
print("Saved minilm.pte. One call gives", list(output.last_hidden_state.shape))
