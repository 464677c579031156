"""How soon input past each limit is refused, with every process's memory capped and a stream running beside it."""

import re
import time

from testbed.bad_requests import past_the_limits
from testbed.raw import RawError, RawStream
from testbed.server import BULKHEAD, Server
from testbed.streams import Background, seeded, undisturbed

_CAP = 2 * 2**30


def main() -> None:
    capped = ["prlimit", f"--data={_CAP}", *BULKHEAD]
    with (
        Server("--device=cpu", "--max-batch-total-tokens=8192", program=capped) as server,
        RawStream(server.url) as raw,
    ):
        expected = undisturbed(server.client, "Beside", **seeded(1, 1000))
        before = server.memory()
        beside = Background(server.client, "Beside", **seeded(1, 1000))
        for name, (inputs, said) in past_the_limits().items():
            beside.wait_for(1)
            began = time.perf_counter()
            try:
                raw.call(**inputs)
            except RawError as error:
                if not re.search(said, str(error)):
                    raise
            else:
                raise RuntimeError(f"{name} was accepted")
            print(f"{name:24}refused in {time.perf_counter() - began:.3f} s")
        if beside.answer() != expected:
            raise RuntimeError("the stream beside them changed")
        grown = server.memory() - before
    print(f"The stream beside them is unchanged. Memory grew by {grown / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
