"""Finds a model's files, in a folder or on the hub, and fetches only those that it needs."""

import json
from pathlib import Path
from typing import Any

from llm_python.contract.errors import SetupError, quote
from llm_python.models.families import check_supported
from llm_python.models.quantization import Quantization, read_quantization

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_QUANTIZE_CONFIG = "quantize_config.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json", _QUANTIZE_CONFIG),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "preprocessor_config.json", "processor_config.json"),
    *(f"{name}.index.json" for name in _WEIGHTS),
]


def locate(model_id: str, revision: str | None, refresh: bool) -> tuple[Path, list[Path]]:
    """The model's folder and its weights. Without `refresh`, a whole copy in the cache spares a call to the hub."""
    if Path(model_id).is_dir():
        if revision:
            raise SetupError(f"revision is {quote(revision)}, but {model_id} is a folder, which has none")
        return _complete(Path(model_id).resolve())
    try:
        return _fetch(model_id, revision) if refresh else _cached(model_id, revision)
    except SetupError as first:
        try:
            return _cached(model_id, revision) if refresh else _fetch(model_id, revision)
        except SetupError as second:
            raise (first if refresh else second) from None


def _cached(model_id: str, revision: str | None) -> tuple[Path, list[Path]]:
    return _complete(_snapshot(model_id, revision, ["config.json"], local_files_only=True))


def _fetch(model_id: str, revision: str | None) -> tuple[Path, list[Path]]:
    folder = _snapshot(model_id, revision, _SMALL_FILES)
    for names in _weight_choices(folder):
        _snapshot(model_id, folder.name, names)
        if all((folder / name).exists() for name in names):
            break
    return _complete(folder)


def _snapshot(model_id: str, revision: str | None, names: list[str], local_files_only: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it

    try:
        return Path(
            snapshot_download(model_id, revision=revision, allow_patterns=names, local_files_only=local_files_only)
        )
    except errors.GatedRepoError:
        raise SetupError(
            f"{model_id} is gated: accept its terms at https://huggingface.co/{model_id}, then set HF_TOKEN to a token "
            "of that account"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise SetupError(
            f"model_id is {quote(model_id)}: that is no folder, and no model on the hub; a private one needs HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"revision is {quote(revision)}: {model_id} has no such branch, tag or commit") from None
    except Exception as error:
        raise SetupError(
            f"{quote(model_id)} is no folder, is not in the cache and cannot be fetched ({error}); check the name, or "
            "run `bulkhead download` where there is a network"
        ) from None


def quantization_of(folder: Path) -> Quantization | None:
    """Early GPTQ checkpoints say it in a file of its own."""
    config, apart = read_json(folder / "config.json"), folder / _QUANTIZE_CONFIG
    try:
        given = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        given = given or config.get("compression_config")  # compressed-tensors' first name for it
        return read_quantization(given or (read_json(apart) if apart.exists() else None))
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"cannot read the quantization_config in {folder}: {error}") from None


def _weight_choices(folder: Path) -> list[list[str]]:
    """Sets of files, the best first. What is not supported is refused here, before its weights are fetched."""
    config, apart = read_json(folder / "config.json"), folder / _QUANTIZE_CONFIG
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise SetupError("this LLaVA is in its training code's layout; use transformers' layout, as llava-hf's are")
    check_supported(config.get("model_type"))
    quantization_of(folder)
    stem = read_json(apart).get("model_file_base_name") if apart.exists() else None  # AutoGPTQ names its own file
    wholes = (*_WEIGHTS, *([f"{Path(str(stem)).name}.safetensors"] if stem else []))
    return [names for whole in wholes for names in (_shards(folder, whole), [whole]) if names]


def _shards(folder: Path, whole: str) -> list[str]:
    """They may not exist: a quantised copy in one file often keeps its original's index."""
    index = folder / f"{whole}.index.json"
    if (folder / whole).exists() or not index.exists():
        return []
    return sorted(set(read_json(index).get("weight_map", {}).values()))


def _complete(folder: Path) -> tuple[Path, list[Path]]:
    choices = [[folder / name for name in names] for names in _weight_choices(folder)]
    weights = next((paths for paths in choices if all(path.exists() for path in paths)), None)
    if not weights:
        missing = (path.name for paths in choices for path in paths if not path.exists())
        raise SetupError(f"{folder} lacks weights: it has no {' and no '.join(list(missing)[:3])}")
    return folder, weights


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
