"""The entry point that Triton loads for this model."""

from llm_python.steps.postprocessing import Postprocessing as TritonPythonModel

__all__ = ["TritonPythonModel"]
