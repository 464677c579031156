import pytest

from testbed.server import Server


@pytest.fixture(scope="session")
def serve(tiny):
    """Starts a tiny model on the faulty kernels, slowed so that its streams last long enough to be disturbed."""

    def start(*flags, family="llama", pause=0.002, env=None):
        model = ("--model-id", tiny(family), "--device=cpu", "--kernels=testbed.faulty_kernels")
        return Server(*model, *flags, env={"FAULTY_PAUSE": str(pause), **(env or {})})

    return start
