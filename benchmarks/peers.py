"""Bulkhead beside llama.cpp and OpenVINO GenAI: each workload in turn on each of them, several times, in one run."""

import argparse
import asyncio
import contextlib
import random
import statistics
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.contenders import Contender, llama_cpp, openvino, over_grpc, over_http, rate
from bulkhead.bench.workloads import WORKLOADS, UsersFile
from testbed.server import Server

_SLOTS = ("-np", "32", "-c", "65536")
_LLAMA_SETTINGS = {
    (*_SLOTS, "-fa", "on"): ("single", "batch", "long", "shared"),
    (*_SLOTS, "-fa", "off"): ("single", "batch"),
    ("-np", "1", "-c", "4096"): ("single", "shared"),  # one slot keeps the common prefix
    ("-np", "1", "-c", "4096", "--spec-type", "ngram-simple"): ("single", "edit"),
}
_OURS = ("Bulkhead, gRPC", "Bulkhead", "Bulkhead int8")
_CARRIED = "vLLM, carried over"
Medians = dict[str, dict[str, float]]


class Entry(NamedTuple):
    name: str  # of its row, which shows the best of its settings
    run: Contender
    workloads: Collection[str] = tuple(WORKLOADS)


async def _enter(arguments: argparse.Namespace, flags: list[str], held: contextlib.AsyncExitStack) -> list[Entry]:
    start = held.enter_async_context
    plain, int8 = (held.enter_context(Server(*flags, *more)) for more in ((), ("--quantize=int8",)))
    int8.settle()
    entries = [
        Entry(_OURS[0], await start(over_grpc(plain.url)), ("single", "batch")),
        Entry(_OURS[1], await start(over_http(plain.gateway))),
        Entry(_OURS[2], await start(over_http(int8.gateway))),
    ]
    for name, model in (("llama.cpp f16", arguments.gguf), ("llama.cpp q8_0", arguments.gguf_8)):
        for settings, workloads in _LLAMA_SETTINGS.items() if model else ():
            entries.append(Entry(name, await start(llama_cpp(arguments.llama_server, model, settings)), workloads))
    for name, model in (("OpenVINO fp16", arguments.openvino), ("OpenVINO int8", arguments.openvino_8)):
        for mode, suited in (((), tuple(WORKLOADS)), (("lookup",), ("edit",))) if model else ():
            entries.append(Entry(name, await start(openvino(arguments.openvino_python, model, mode)), suited))
    return entries


def _outdone(entry: Entry, rates: dict[Entry, list[float]]) -> bool:
    return any(other.name == entry.name and max(rates[entry]) < 0.9 * min(rates[other]) for other in rates)


async def _measure(arguments: argparse.Namespace, flags: list[str]) -> Medians:
    medians: Medians = defaultdict(dict)
    async with contextlib.AsyncExitStack() as held:
        entries, chance = await _enter(arguments, flags, held), random.Random(0)
        for entry in entries:
            await rate(entry.run, WORKLOADS["edit"].bodies(1, chance))
        for name in arguments.workloads:
            workload = UsersFile(arguments.prompts) if arguments.prompts else WORKLOADS[name]
            streams = arguments.streams or WORKLOADS[name].streams
            rates = {entry: list[float]() for entry in entries if name in entry.workloads}
            contending = list(rates)
            for _ in range(arguments.runs * (3 if streams == 1 else 1)):
                bodies = workload.bodies(streams, chance)
                for entry in contending:
                    # The two ways into one Bulkhead must not find each other's prompts in its cache.
                    mark = "1" if entry.name == _OURS[0] else "0"
                    marked = [body | {"prompt": mark + body["prompt"]} for body in bodies]
                    rates[entry].append(await rate(entry.run, marked))
                if streams > 1:  # these take long, so a setting that is well behind another is not run again
                    contending = [entry for entry in contending if not _outdone(entry, rates)]
            for entry, values in rates.items():
                print(f"{name:8}{entry.name:16}", *(f"{value:7.1f}" for value in values), flush=True)
                if entry in contending:
                    medians[entry.name][name] = max(medians[entry.name].get(name, 0), statistics.median(values))
            if name == "shared" and arguments.vllm_ratio and arguments.gguf:
                slotted = next(values for entry, values in rates.items() if entry.name == "llama.cpp f16")
                medians[_CARRIED][name] = arguments.vllm_ratio * statistics.median(slotted)
    return medians


def _table(medians: Medians, workloads: list[str]) -> str:
    rows = [["Tokens a second", *workloads], ["---"] * (len(workloads) + 1)]
    rows += [[name, *(f"{found[w]:.1f}" if w in found else "" for w in workloads)] for name, found in medians.items()]
    peers = [name for name in medians if name not in _OURS]
    for title, ours, rivals in (
        ("gRPC over llama.cpp f16", _OURS[0], [name for name in peers if name == "llama.cpp f16"]),
        (
            "16 bits over the best 16-bit peer",
            _OURS[1],
            [name for name in peers if name.endswith("16") or name == _CARRIED],
        ),
        ("int8 over the best peer", _OURS[2], peers),
    ):
        ratios = {w: found / max(medians[r].get(w, 0) for r in rivals) for w, found in medians[ours].items() if rivals}
        if ratios:
            label = f"**{title}** (geometric mean {statistics.geometric_mean(ratios.values()):.2f})"
            rows.append([label, *(f"**{ratios[w]:.2f}**" if w in ratios else "" for w in workloads)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _plot(medians: Medians, workloads: list[str], path: Path) -> None:
    figure, names = Figure(figsize=(12, 3), layout="constrained"), [n for n in medians if n not in (_OURS[0], _CARRIED)]
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        colours = ["tab:blue" if name in _OURS else "tab:gray" for name in names]
        axes.bar_label(
            axes.barh(names, [medians[name][workload] for name in names], color=colours), fmt="%.0f", padding=2
        )
        axes.set(title=workload, xlabel="tokens a second", ylim=(len(names) - 0.5, -0.5))
        axes.margins(x=0.25)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `bulkhead serve`.", allow_abbrev=False
    )
    parser.add_argument("--llama-server", type=Path, help="a natively built llama-server")
    parser.add_argument("--gguf", type=Path, help="the model at f16")
    parser.add_argument("--gguf-8", type=Path, help="the model at q8_0")
    parser.add_argument("--openvino-python", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--openvino", type=Path, help="the model exported at fp16")
    parser.add_argument("--openvino-8", type=Path, help="the model exported at int8")
    parser.add_argument("--vllm-ratio", type=float, help="of vLLM to llama.cpp f16 with 32 slots on `shared`")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--streams", type=int, help="in place of each workload's own number")
    parser.add_argument("--prompts", type=Path, help="JSON Lines with max_tokens and ignore_eos, in place of its own")
    parser.add_argument("--runs", type=int, default=3, help="of each workload; three times as many of a lone stream")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    arguments, flags = parser.parse_known_args()
    medians = asyncio.run(_measure(arguments, flags))
    print(_table(medians, arguments.workloads))
    if arguments.plot:
        _plot(medians, arguments.workloads, arguments.plot)


if __name__ == "__main__":
    main()
