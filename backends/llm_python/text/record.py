"""A model's record: what the three steps need to know of it, resolved once by a child and kept in the cache."""

from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from llm_python.contract.errors import SetupError
from llm_python.contract.limits import Limits
from llm_python.contract.settings import Settings
from llm_python.text.image_layout import ImageLayout

RECORD_FILE, TOKENIZER_FILE = "record.json", "tokenizer.json"


class Record(msgspec.Struct, frozen=True):
    revision: str | None
    vocabulary: int  # ids that both the tokenizer and the model know
    context: int
    eos_ids: tuple[int, ...]
    chat_template: str | None
    special_tokens: dict[str, str | list[str]]
    sampling: dict[str, int | float] = {}  # the options that generation_config.json recommends
    images: ImageLayout | None = None


def read_record(folder: Path) -> Record:
    return msgspec.json.decode((folder / RECORD_FILE).read_bytes(), type=Record)


def read_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / TOKENIZER_FILE))


def limits_of(record: Record, settings: Settings, pool_tokens: int | None = None) -> Limits:
    """Unless it is set, the longest sequence is what both the model and the KV pool can hold."""
    pool = pool_tokens or settings.max_batch_total_tokens or record.context
    total = settings.max_total_tokens or min(record.context, pool)
    if total > record.context:
        raise SetupError(f"max_total_tokens is {total}: the limit is {record.context}, the model's context")
    prompt = settings.max_input_tokens or total - 1
    if prompt >= total:
        raise SetupError(f"max_input_tokens is {prompt}: it must be below {total} (max_total_tokens)")
    image_token = record.images.token if record.images else None
    return Limits(record.vocabulary, prompt, total, settings.max_concurrent_requests, record.eos_ids, image_token)
