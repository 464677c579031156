"""Collectives between the ranks of a group: NCCL on GPUs, gloo on CPUs."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from llm_python.contract.errors import SetupError
from llm_python.models.shard import share


class RankGroup:
    def __init__(
        self,
        rank: int,
        size: int,
        store: str,
        device: torch.device,
        on_progress: Callable[[], None],
        exact: bool = True,
    ) -> None:
        self.rank, self.size, self.device, self._exact = rank, size, device, exact
        self._on_progress = on_progress
        if size > 1:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo")
            backend = "nccl" if device.type == "cuda" else "gloo"
            patience = timedelta(days=1)  # it is the supervisor that decides when a rank is stuck
            dist.init_process_group(backend, store, patience, size, rank)
            self._check(backend)

    def sum(self, part: Tensor) -> Tensor:
        """When exact, adds in rank order: an all-reduce picks its order by the tensor's size, and so by the batch."""
        self._on_progress()  # every layer passes here, at any number of ranks
        if self.size == 1:
            return part
        if not self._exact:
            dist.all_reduce(part)
            return part
        total, *others = self._gather(part).unbind()
        for other in others:
            total += other
        return total

    def join(self, part: Tensor, width: int) -> Tensor:
        self._on_progress()
        if self.size == 1:
            return part
        padded = torch.nn.functional.pad(part, (0, -(-width // self.size) - part.shape[1]))
        parts = self._gather(padded)
        return torch.cat([parts[rank][:, : len(share(width, rank, self.size))] for rank in range(self.size)], dim=1)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites the tensor with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def least(self, number: int) -> int:
        return number if self.size == 1 else int(self._gather(torch.tensor([number], device=self.device)).min())

    def _gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty((self.size, *part.shape))
        dist.all_gather(list(parts), part)
        return parts

    def _check(self, backend: str) -> None:
        cure = "check that /dev/shm has room, then try NCCL_P2P_DISABLE=1; NCCL_DEBUG=WARN says more"
        try:
            numbers = self._gather(torch.tensor([self.rank], device=self.device)).flatten().tolist()
        except RuntimeError as error:
            raise SetupError(f"the ranks cannot exchange data over {backend} ({error}); on GPUs, {cure}") from None
        if numbers != list(range(self.size)):
            raise SetupError(f"{backend} delivered {numbers} for the ranks' numbers; on GPUs, {cure}")
