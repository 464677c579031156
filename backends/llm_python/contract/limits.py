"""Every limit on a request. The constants hold for all models; `Limits` are those of the model being served."""

from msgspec import Struct

MAX_TEXT_BYTES = 8 * 2**20
MAX_TOKENIZE_BYTES = 2 * 2**20
MAX_PARAMETER_BYTES = 2 * 2**20
MAX_ROWS = 256
MAX_SEQUENCES = 128
MAX_WORDS = 256
MAX_WORD_LENGTH = 1024
MAX_LISTED_TOKENS = 16384
MAX_LISTED_IN_ALL = 2**18
MAX_ALTERNATIVES = 64
MAX_ALTERNATIVES_HELD = 2**20
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 120_000_000
MAX_IMAGE_ASPECT = 200
MAX_OPEN_IMAGE_BYTES = 2**30
PREPARATION_SECONDS = 20


class Limits(Struct, frozen=True):
    vocabulary: int
    max_input_tokens: int
    max_total_tokens: int
    max_open_sequences: int
    eos_ids: tuple[int, ...]
    image_token: int | None = None  # None if the model takes no images
