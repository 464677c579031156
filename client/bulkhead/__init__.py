"""Bulkhead's clients, and all else that runs outside tritonserver."""

from bulkhead.async_client import AsyncClient
from bulkhead.client import Client
from bulkhead.wire import Generation
from llm_python.contract.errors import (
    BulkheadError,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from llm_python.contract.results import Health, TokenDetail

__all__ = [
    "AsyncClient",
    "BulkheadError",
    "Client",
    "Generation",
    "GenerationError",
    "Health",
    "InvalidRequestError",
    "OverloadedError",
    "TokenDetail",
    "UnavailableError",
]
