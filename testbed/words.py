"""A tokenizer of any size, for models with made-up weights: token 7 is the word w7."""

from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def word_tokenizer(size: int) -> Any:
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
