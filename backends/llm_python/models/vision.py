"""LLaVA's eyes: transformers' image processor and CLIP tower, and the projector into the decoder's embeddings.

Only a model that takes images imports this, and with it transformers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from bulkhead_kernels.ops import activation_dtype
from llm_python.contract.errors import SetupError, quote
from llm_python.contract.limits import MAX_IMAGE_PIXELS
from llm_python.models.coded import Coded
from llm_python.models.products import Products
from llm_python.text.image_layout import Grid, ImageLayout
from llm_python.text.record import read_record


@dataclass(frozen=True, eq=False)
class Tiles:
    pixels: Tensor  # [tiles, 3, side, side]: the whole image, then the grid's tiles row by row
    grid: Grid | None
    tokens: int


def _processor(folder: Path, config: Any) -> Any:
    if config.model_type == "llava_next":
        return transformers.LlavaNextImageProcessorPil.from_pretrained(folder)
    return transformers.LlavaImageProcessorPil.from_pretrained(folder)  # CLIP's, with padding to a square if asked for


def describe_vision(folder: Path, config: Any, tokenizer: Any, target: Path) -> ImageLayout:
    """Also leaves in the record's folder what `Vision` reads."""
    tower, strategy = config.vision_config, config.vision_feature_select_strategy
    if tower.model_type != "clip_vision_model" or strategy != "default":
        raise SetupError(
            f"the vision tower is {quote(tower.model_type)} with the features {quote(strategy)}: "
            "only clip_vision_model with default is supported"
        )
    try:
        processor = _processor(folder, config)
    except OSError:
        raise SetupError(f"{folder} has no image processor; copy preprocessor_config.json into it") from None
    placeholder = tokenizer.convert_ids_to_tokens(config.image_token_id)
    if placeholder is None:
        raise SetupError(f"the tokenizer lacks the image token, {config.image_token_id}")
    canvases = tuple((height, width) for height, width in getattr(config, "image_grid_pinpoints", ()))
    if canvases:
        processor.image_grid_pinpoints = config.image_grid_pinpoints
    config.save_pretrained(target)
    processor.save_pretrained(target)
    patches = tower.image_size // tower.patch_size
    return ImageLayout(config.image_token_id, placeholder, tower.image_size, patches, canvases)


class Vision:
    def __init__(self, record: Path, products: Products, on_progress: Callable[[], None]) -> None:
        layout, config = read_record(record).images, transformers.AutoConfig.from_pretrained(record)
        assert layout
        self.layout, self._processor = layout, _processor(record, config)
        self._device, self._dtype = products.device, activation_dtype(products.dtype, products.device)
        chosen = config.vision_feature_layer
        self._chosen_layers = [chosen] if isinstance(chosen, int) else chosen
        with torch.device("meta"):
            self._tower = transformers.CLIPVisionModel(config.vision_config).eval()
            self._projector = LlavaMultiModalProjector(config)
        self._fill(self._tower, "vision_tower.", products)
        self._fill(self._projector, "multi_modal_projector.", products)
        self._tower.embeddings.position_ids = torch.arange(layout.patches**2 + 1, device=self._device)[None]
        for layer in self._tower.encoder.layers:
            layer.register_forward_hook(lambda *_: on_progress())
        if layout.canvases:
            newline = products.checkpoint.read("image_newline", (products.model.hidden_size,))
            self._newline = newline.to(self._device, self._dtype, copy=True)

    def tiles(self, image: Image.Image) -> Tiles:
        """Uses only the host, and may run in any thread."""
        side = math.isqrt(MAX_IMAGE_PIXELS)
        if self._processor.do_pad and not self.layout.canvases and max(image.size) > side:
            image = ImageOps.contain(image, (side, side))  # it is padded to a square before it is scaled down
        pixels = torch.as_tensor(self._processor(image, return_tensors="np").pixel_values, dtype=torch.float32)
        return Tiles(pixels.flatten(0, -4), self.layout.grid(*image.size), self.layout.tokens(*image.size))

    @torch.inference_mode()
    def features(self, tiles: Tiles) -> Tensor:
        """[tokens, hidden]. An image goes through alone, so its features do not depend on any other."""
        states = self._tower(tiles.pixels.to(self._device, self._dtype), output_hidden_states=True).hidden_states
        patches: Tensor = self._projector(torch.cat([states[layer][:, 1:] for layer in self._chosen_layers], dim=-1))
        if not tiles.grid:
            return patches[0]
        (high, wide, rows, columns), side = tiles.grid, self.layout.patches
        canvas = patches[1:].view(high, wide, side, side, -1).transpose(1, 2).reshape(high * side, wide * side, -1)
        covered = canvas[rows.start : rows.stop, columns.start : columns.stop]
        lines = torch.cat([covered, self._newline.expand(len(rows), 1, -1)], dim=1)
        return torch.cat([patches[0], lines.flatten(0, 1)])

    def largest(self) -> Tiles:
        """Of a blank image that takes the most tiles."""
        height, width = max(self.layout.canvases or [(self.layout.tile,) * 2], key=lambda size: size[0] * size[1])
        return self.tiles(Image.new("RGB", (width, height)))

    def _fill(self, module: nn.Module, prefix: str, products: Products) -> None:
        """Quantised layers are widened: the tower is small beside the decoder."""
        tensors = {}
        for name, blank in module.state_dict().items():
            if blank.dim() == 2:
                stored = products.stored(prefix + name.removesuffix(".weight"), (blank.shape[0], blank.shape[1]))
            else:
                stored = products.checkpoint.read(prefix + name, blank.shape)
            tensor = stored.dense() if isinstance(stored, Coded) else stored
            tensors[name] = tensor.to(self._device, self._dtype, copy=True)
        module.load_state_dict(tensors, assign=True)
