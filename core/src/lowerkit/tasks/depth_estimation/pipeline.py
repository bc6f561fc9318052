"""The pipeline of depth estimation."""

from typing import Any

import torch

from lowerkit.tasks.handler import Handler
from lowerkit.tasks.media.extras import import_extra
from lowerkit.tasks.media.frames import shoot
from lowerkit.tasks.media.images import read_image


class DepthEstimator(Handler):
    tensor_name = "depths"

    def run(self, given: Any, /) -> dict[str, Any]:
        """Return the model's value for each pixel, and a grey image in which those span from black to white."""
        image = read_image(given)
        depths = self.methods["forward"](*shoot(image, self.stored.settings).arguments).clone()
        if depths.shape != (image.height, image.width):  # The photo was over max_side, and the model read it smaller.
            depths = torch.nn.functional.interpolate(depths[None, None], image.size[::-1], mode="bicubic")[0, 0]
        shares = (depths - depths.min()) / (depths.max() - depths.min()).clamp(min=1e-30)
        return {"predicted_depth": depths, "depth": import_extra("PIL.Image").fromarray((shares * 255).byte().numpy())}

    def make_plain(self, result: Any, /) -> Any:
        depths = result["predicted_depth"]
        return {"shape": list(depths.shape), "least": float(depths.min()), "most": float(depths.max())}

    def format_result(self, result: Any, /) -> str:
        plain = self.make_plain(result)
        height, width = plain["shape"]
        return f"{width} by {height} values from {plain['least']:.4g} to {plain['most']:.4g}. -o map.png draws them."

    def make_tensor(self, result: Any, /) -> torch.Tensor:
        return result["predicted_depth"]

    def draw(self, _given: Any, result: Any, /) -> Any:
        return result["depth"]
