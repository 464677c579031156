"""Which part of the model a rank holds. Nothing has to divide evenly."""

from dataclasses import dataclass

from llm_python.contract.errors import SetupError
from llm_python.models.architecture import Architecture


def share(count: int, rank: int, ranks: int) -> range:
    return range(count * rank // ranks, count * (rank + 1) // ranks)


@dataclass(frozen=True)
class Shard:
    """A KV head whose query heads lie on two ranks is held by both."""

    rank: int
    heads: range
    kv_heads: range
    head_starts: tuple[int, ...]  # as in `AttentionLayer`
    mlp: range
    vocabulary: range


def plan_shard(model: Architecture, rank: int, ranks: int) -> Shard:
    if ranks > model.heads:
        raise SetupError(f"num_shard is {ranks}: the limit is {model.heads}, the model's number of attention heads")
    heads, group = share(model.heads, rank, ranks), model.heads // model.kv_heads
    kv_heads = range(heads.start // group, (heads.stop - 1) // group + 1)
    starts = (*(max(kv * group - heads.start, 0) for kv in kv_heads), len(heads))
    return Shard(
        rank, heads, kv_heads, starts, share(model.mlp_size, rank, ranks), share(model.embedding_rows, rank, ranks)
    )
