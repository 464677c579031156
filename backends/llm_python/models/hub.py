"""Finds a model's files, in a folder or on the hub, and fetches only those that it needs."""

import json
from pathlib import Path
from typing import Any

from llm_python.contract.errors import SetupError, quote
from llm_python.models.families import find_family

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json", _INDEX),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt"),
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
    return _complete(_snapshot(model_id, folder.name, _weight_names(folder)))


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


def _weight_names(folder: Path) -> list[str]:
    """Refuses an unknown architecture first, before its weights are fetched."""
    find_family(_read_json(folder / "config.json").get("model_type"))
    if (folder / _WHOLE).exists() or not (folder / _INDEX).exists():
        return [_WHOLE]
    return sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values()))


def _complete(folder: Path) -> tuple[Path, list[Path]]:
    weights = [folder / name for name in _weight_names(folder)]
    for path in weights:
        if not path.exists():
            raise SetupError(f"{folder} has no {path.name}; weights must be in the safetensors format")
    return folder, weights


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
