"""The longest pause that a stream sees when its worker is killed or stopped."""

import signal
import statistics
import sys
from itertools import pairwise

from testbed.server import Server
from testbed.streams import Background, seeded, undisturbed

_PROMPT, _OPTIONS = "Once upon a time", seeded(1, 200)


def _pause(server: Server, sign: signal.Signals) -> float:
    server.settle()
    expected, worker = undisturbed(server.client, _PROMPT, **_OPTIONS), server.worker()
    stream = Background(server.client, _PROMPT, **_OPTIONS)
    stream.wait_for(20)
    worker.send_signal(sign)
    if stream.answer() != expected:
        raise RuntimeError("the stream changed")
    return max(later - earlier for earlier, later in pairwise(stream.arrivals))


def main() -> None:
    with Server(*sys.argv[1:]) as server:
        for sign, runs in ((signal.SIGKILL, 5), (signal.SIGSTOP, 2)):
            pauses = [_pause(server, sign) for _ in range(runs)]
            print(f"{sign.name}: median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s of {runs}")


if __name__ == "__main__":
    main()
