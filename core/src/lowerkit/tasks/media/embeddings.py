"""How `lowerkit run` shows embeddings."""

import torch

# This number of values is shown of each.
_VALUES_SHOWN = 4


def format_embeddings(result: torch.Tensor) -> str:
    """Return a line for each row, which from the second on has its cosine with the first."""
    cosines = torch.cosine_similarity(result, result[:1]).tolist()
    lines: list[str] = []
    for row, cosine in zip(result, cosines, strict=True):
        line = f"{' '.join(f'{value:7.4f}' for value in row[:_VALUES_SHOWN].tolist())} ... ({len(row)} values)"
        lines.append(f"{line}, cosine with the first: {cosine:.3f}" if lines else line)
    return "\n".join(lines)
