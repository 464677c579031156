"""The entry point that Triton loads for this model."""

from llm_python.steps.preprocessing import Preprocessing as TritonPythonModel

__all__ = ["TritonPythonModel"]
