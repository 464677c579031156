"""Starts a server with the default model, streams one answer over gRPC, and stops it."""

import contextlib
import socket
import subprocess
import sys
import time

from bulkhead import Client, UnavailableError

QUESTION = "Why does a ship have watertight compartments?"


def main() -> int:
    names = ("grpc-port", "http-port", "metrics-port", "port")
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in names]
    flags = [f"--{name}={port}" for name, port in zip(names, ports, strict=True)]

    server = subprocess.Popen([sys.executable, "-m", "bulkhead", "serve", *flags])
    try:
        with Client(f"127.0.0.1:{ports[0]}") as client:
            while server.poll() is None:
                try:
                    client.health()
                    break
                except UnavailableError:
                    time.sleep(0.2)
            else:
                return 1
            time.sleep(0.7)  # for the server's summary to be printed first
            print(f"\n> {QUESTION}\n")
            for part in client.stream([{"role": "user", "content": QUESTION}], max_tokens=160):
                print(part.text, end="", flush=True)
            print("\n\nTo keep a server running: .venv/bin/bulkhead serve\n", flush=True)
            return 0
    except KeyboardInterrupt:
        return 130
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    sys.exit(main())
