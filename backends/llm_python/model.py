"""The entry point that Triton loads for the backend `llm_python`."""

from llm_python.steps.llm import Llm as TritonPythonModel

__all__ = ["TritonPythonModel"]
