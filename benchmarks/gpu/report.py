"""Writes down what the stages found. The first of them is the one that describes the machine."""

import json
from pathlib import Path

from benchmarks.gpu.stages import Outcome


def write_report(folder: Path, outcomes: list[Outcome]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results = {o.name: {"status": o.status, "seconds": round(o.seconds, 1), "figures": o.figures} for o in outcomes}
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    (folder / "log.txt").write_text("".join(f"===== {o.name}: {o.status}\n{o.log}\n" for o in outcomes))

    machine = outcomes[0].figures[0] if outcomes[0].figures else {}
    lines = [f"- {name}: {value}" for name, value in machine.items()]
    lines += ["", "| Stage | Outcome | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {o.name} | {o.status} | {o.seconds:.0f} |" for o in outcomes]
    lines += ["", "| Stage | Workload | Tokens a second | Weights read, GB/s | Of the copy rate |", "| --- " * 5 + "|"]
    for outcome in outcomes[1:]:
        for row in outcome.figures:
            rate = row.get("weights GB/s")
            bandwidth = f"{rate:.4g} | {rate / machine['copy GB/s']:.0%}" if rate else " | "
            lines.append(f"| {outcome.name} | {row['workload']} | {row['tokens/s']:.1f} | {bandwidth} |")
    (folder / "report.md").write_text("\n".join(lines) + "\n")
