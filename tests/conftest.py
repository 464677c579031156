import functools
import os

import pytest
from hypothesis import HealthCheck, settings

from llm_python.contract.settings import cache_folder
from testbed.checkpoints import write_tiny
from testbed.quantizers import SCHEMES, quantize, write_source

# Kernels compiled here serve the servers that tests start, too.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder("kernels")))

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint, written once."""
    return functools.cache(lambda family="llama": write_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """The folder of a scheme's tiny checkpoint. Each tool runs once."""
    folder = tmp_path_factory.mktemp("quantized")
    source = write_source(folder)
    run = functools.cache(lambda tool: quantize(tool, source, folder, SCHEMES[tool]))

    def checkpoint(scheme):
        run(next(tool for tool, schemes in SCHEMES.items() if scheme in schemes))
        return folder / scheme

    return checkpoint
