"""Reads what the processor of a language model does to an image: its tiles, and the tokens that stand for them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lowerkit.errors import LowerkitError
from lowerkit.tasks.checkpoint import Checkpoint
from lowerkit.tasks.huggingface.inputs.image_input import ProcessorInput, read_filter
from lowerkit.tasks.huggingface.inputs.processor_settings import describe_settings, refuse_unknown_settings
from lowerkit.tasks.image_text_to_text.template import ImageTokens, count_tiles, name_grid
from lowerkit.tasks.limits import Limits
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.images import read_image
from lowerkit.tasks.preparation.filters import FILTERS
from lowerkit.tasks.preparation.image_input import DEFAULT_SIDE, have_same_pixels, measure_colours
from lowerkit.tasks.preparation.resizing import Resize
from lowerkit.tasks.preparation.samples import make_image
from lowerkit.tasks.preparation.tiles import GridOfTiles, OneTile
from lowerkit.tasks.preparation.tiling import Tiling

# A made-up image has this number of pixels for each tile along a side.
_TRIAL_TILE = 60
_TEXT_HEADS = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"


class ChatImages:
    """The images that a checkpoint's language model takes.

    Attributes:
        tiler: It cuts a photo into tiles,
        colours: and this normalizes their levels.
        tiling: The rule for their grid, if there is one.
        by_grid: A made-up image for each grid that there can be. The first has the fewest tiles.
    """

    tiler: nn.Module

    def __init__(self, checkpoint: Checkpoint, limits: Limits) -> None:
        import_extra("PIL.Image")  # transformers would only say that it finds no processor.
        self.processor = _load_processor(checkpoint)
        self.max_side, self._name = limits.max_side or DEFAULT_SIDE, checkpoint.name
        self.tiling: Tiling | None = None
        if getattr(self.processor.image_processor, "max_image_size", None):
            self._read_tiling(self.processor.image_processor)
        elif len(self.prepare(read_image(make_image(_TRIAL_TILE, 3 * _TRIAL_TILE)))) > 1:
            raise self._refuse()  # It has a grid by another rule.
        else:
            preprocess = ProcessorInput(checkpoint, limits).preprocess
            self.tiler, self.colours = OneTile([preprocess.resize]), preprocess.colours
        self.by_grid = dict(self._make_images())
        self._require_same_tiles()

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_side": self.max_side, **({"tiling": asdict(self.tiling)} if self.tiling else {})}

    def prepare(self, image: Any) -> Tensor:
        """Return the processor's tiles of a Pillow image, as [tiles, 3, height, width]."""
        pixels: Tensor = self.processor.image_processor(image, return_tensors="pt")["pixel_values"]
        return pixels.flatten(0, -4)

    def find_tokens(self, token_id: int, per_tile: int, *, adds_special_tokens: bool) -> ImageTokens:
        """Ask the processor what takes the place of an image of each grid."""
        tokenizer, placeholder, texts = self.processor.tokenizer, str(self.processor.image_token), {}
        token = tokenizer.convert_ids_to_tokens(token_id)
        for grid, image in self.by_grid.items():
            ids = self.processor(text=placeholder, images=[read_image(image)], add_special_tokens=False)["input_ids"][0]
            texts[grid] = tokenizer.decode(ids, clean_up_tokenization_spaces=False).replace(token * per_tile, token)
            if texts[grid].count(token) != count_tiles(grid):
                raise LowerkitError(
                    f"the processor of {self._name} gives an image other tokens than the {per_tile} rows that its "
                    "encoder makes of each tile, which lowerkit cannot follow"
                )
        return ImageTokens(placeholder, texts, token_id, per_tile, adds_special_tokens)

    def _read_tiling(self, processor: Any) -> None:
        refuse_unknown_settings(processor, self._name)
        filter_name, longest_edge = read_filter(processor), dict(processor.size).get("longest_edge")
        if not (processor.do_resize and longest_edge and filter_name in FILTERS):
            raise self._refuse()
        tiling = Tiling(longest_edge, dict(processor.max_image_size)["longest_edge"])
        if processor.do_image_splitting and tiling.most_along_a_side > 1:
            self.tiling, self.tiler = tiling, GridOfTiles(tiling, filter_name)
        else:
            self.tiler = OneTile([Resize(geometry, filter_name) for geometry in (tiling.scaling, tiling.shrinking)])
        self.colours = measure_colours(self.prepare)

    def _make_images(self) -> Iterator[tuple[str, Tensor]]:
        if not self.tiling:
            yield name_grid(0, 0), self._make_image(3, 4)
            return
        most = self.tiling.most_along_a_side
        for fewer in range(1, most + 1):
            for rows, columns in ((fewer, most), (most, fewer)):
                yield name_grid(rows, columns), self._make_image(rows, columns)

    def _make_image(self, rows: int, columns: int) -> Tensor:
        """The shorter side ends inside its last tile, so the photo is stretched."""
        most = max(rows, columns)
        tile = min(_TRIAL_TILE, self.max_side // most)
        return make_image(*(tile * count - (tile // 3 if count < most else 0) for count in (rows, columns)))

    def _require_same_tiles(self) -> None:
        """The grids of the other images are compared when their tokens are found."""
        for image in list(self.by_grid.values())[:2]:
            tiles = self.colours(self.tiler(image)[0].to(torch.float32))
            if not have_same_pixels(tiles, self.prepare(read_image(image)), self.colours):
                raise self._refuse()

    def _refuse(self) -> LowerkitError:
        processor = self.processor.image_processor
        return LowerkitError(
            f"lowerkit cannot do in a program what this {type(processor).__name__}, with "
            f"{describe_settings(processor) or 'its defaults'}, does to an image"
        )


def _load_processor(checkpoint: Checkpoint) -> Any:
    """For images, SmolVLM2's processor is that of Idefics3. Its own needs two more libraries, which are for videos."""
    kind = "Idefics3Processor" if checkpoint.config.model_type == "smolvlm" else "AutoProcessor"
    try:
        return checkpoint.load_part(kind, "a processor of images and texts")
    except LowerkitError as error:
        if not checkpoint.list_classes(_TEXT_HEADS):
            raise
        raise LowerkitError(f"{error}. To lower it without its images, name the task 'text-generation'") from error
