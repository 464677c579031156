import functools

import pytest

from testbed.llava import write_llava


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    """The folder of a tiny LLaVA, written once."""
    return functools.cache(lambda kind="llava_next": write_llava(tmp_path_factory.mktemp(kind), kind))
