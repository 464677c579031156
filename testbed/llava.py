"""Tiny LLaVAs that transformers writes, images for them, and transformers as their oracle."""

import base64
import io
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import ExifTags, Image, ImageOps
from safetensors.torch import load_file, save_file

from testbed.checkpoints import VOCABULARY, sentencepiece_tokenizer, tiny_config, write_random

TILE, PATCH = 28, 7
CANVASES = [[28, 56], [56, 28], [56, 56], [84, 28], [28, 84]]

# As LLaVA's own templates, it reads only parts, and leaves the BOS to the tokenizer.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content | selectattr('type', 'equalto', 'image') %}"
    "{{ '<image>\\n' }}{% endfor %}{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} "
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_llava(folder: Path, model_type: str, text: Any = None) -> Path:
    """`text` is the language model's config. The image token is one more row of its embedding."""
    text = text or tiny_config("mistral", sliding_window=None)  # or the answer would not see the image
    text.vocab_size = VOCABULARY + 1
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    tower = transformers.CLIPVisionConfig(image_size=TILE, patch_size=PATCH, initializer_range=0.2, **sizes)
    tiled = model_type == "llava_next"
    shared: dict[str, Any] = {"image_grid_pinpoints": CANVASES} if tiled else {}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, image_token_index=VOCABULARY, **shared
    )
    write_random(folder, transformers.AutoModelForImageTextToText, config)

    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images: Any = transformers.LlavaNextImageProcessorPil if tiled else transformers.CLIPImageProcessorPil
    processor: Any = transformers.LlavaNextProcessor if tiled else transformers.LlavaProcessor
    processor(
        images(size={"shortest_edge": TILE}, crop_size={"height": TILE, "width": TILE}, **shared),
        tokenizer,
        patch_size=PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def with_layers_of(llava: Path, language_model: Path, folder: Path) -> Path:
    """A copy of a LLaVA with another checkpoint's decoder layers, laid out as published LLaVAs are."""
    shutil.copytree(llava, folder)
    layers = {
        name: tensor for name, tensor in load_file(language_model / "model.safetensors").items() if "layers." in name
    }
    kept = load_file(llava / "model.safetensors")
    kept = {name: tensor for name, tensor in kept.items() if "layers." not in name or "vision_tower" in name}
    tensors = kept | {f"language_model.{name}": tensor for name, tensor in layers.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config, theirs = (json.loads((path / "config.json").read_text()) for path in (llava, language_model))
    config |= {key: value for key, value in theirs.items() if key == "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config))

    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "chat_template.jinja").unlink()
    return folder


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Smooth blotches of colour, which look different when turned."""
    colours = np.random.default_rng([width, height, seed]).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height))


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def photos() -> dict[str, tuple[bytes, Image.Image]]:
    """Files as people send them, each with what a viewer shows."""
    image, turned = picture(90, 50), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    grey, cut_out, on_white = image.convert("L"), image.convert("RGBA"), image.copy()
    cut_out.paste((0, 0, 0, 0), (0, 0, 45, 50))
    on_white.paste((255, 255, 255), (0, 0, 45, 50))
    palette = image.quantize()
    return {
        "JPEG turned by EXIF": (saved(image.rotate(90, expand=True), "JPEG", exif=turned, quality=95), image),
        "CMYK JPEG": (saved(image.convert("CMYK"), "JPEG", quality=95), image),
        "grey JPEG": (saved(grey, "JPEG"), grey.convert("RGB")),
        "16-bit grey PNG": (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
        "PNG with alpha": (saved(cut_out), on_white),
        "WebP": (saved(image, "WEBP", quality=95), image),
        "animated GIF": (saved(palette, "GIF", save_all=True, append_images=[grey]), palette.convert("RGB")),
    }


class LlavaOracle:
    """transformers' processor and model, in float32. The processor turns each upright image to RGB."""

    def __init__(self, folder: Path) -> None:
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self.model: Any = load(folder, dtype=torch.float32, attn_implementation="eager")
        self.processor: Any = transformers.AutoProcessor.from_pretrained(folder)

    def inputs(self, prompt: str | list[Any], files: Sequence[bytes]) -> Any:
        """The prompt is text, or messages whose `image` parts are bare."""
        if not isinstance(prompt, str):
            prompt = self.processor.apply_chat_template(prompt, add_generation_prompt=True)
        images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
        return self.processor(text=prompt, images=images or None, return_tensors="pt")

    def error(self, inputs: Any, output: Sequence[int], log_probs: Sequence[float | None]) -> float:
        """The largest difference from its own log probabilities of the output."""
        ids = torch.cat([inputs["input_ids"], torch.tensor([output])], dim=1)
        with torch.inference_mode():
            logits = self.model(**{**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits
        own = logits[0, -len(output) - 1 : -1].log_softmax(-1)[range(len(output)), list(output)]
        return float((own - torch.tensor(log_probs)).abs().max())
