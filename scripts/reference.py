"""Writes docs/reference.md and model_repository/ from the contract. With --print, it only prints the page."""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bulkhead.repository import repository_files, write_files
from llm_python.contract import options, settings

_BOUNDS = {"ge": "at least", "minimum": "at least", "gt": "above", "exclusiveMinimum": "above"}
_BOUNDS |= {"le": "at most", "maximum": "at most", "lt": "below", "exclusiveMaximum": "below"}


def _values(schema: Mapping[str, Any]) -> str:
    if "anyOf" in schema:
        return _values(schema["anyOf"][0] | {key: value for key, value in schema.items() if key != "anyOf"})
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    bounds = [f"{words} {schema[key]}" for key, words in _BOUNDS.items() if key in schema]
    bounds += [f"up to {schema[key]} entries" for key in ("maxItems", "maxProperties") if key in schema]
    return ", ".join([schema.get("type", ""), *bounds])


def _default(value: object) -> str:
    return "" if value in (None, (), {}) else f"`{json.dumps(value)}`"


def _names(name: str, aliases: Mapping[str, str]) -> str:
    return " or ".join(f"`{word}`" for word in (name, *(alias for alias in aliases if aliases[alias] == name)))


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    titles = list(header)
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def page() -> str:
    tensors = {name: tensor.datatype + " list" * tensor.is_list for name, tensor in options.tensor_inputs().items()}
    schema = options.Options.model_json_schema()["properties"]
    option_rows = [
        (
            _names(name, options.ALIASES),
            tensors.get(name, ""),
            _values(schema[name]),
            _default(f.default),
            f.description or "",
        )
        for name, f in options.Options.model_fields.items()
    ]
    schema = settings.Settings.model_json_schema()["properties"]
    setting_rows = [
        (_names(name, settings.ALIASES), _values(schema[name]), _default(field.default), field.description or "")
        for name, field in settings.Settings.model_fields.items()
    ]
    return f"""# Options and settings

<!-- Written by scripts/reference.py. -->

## Options of a request

Each may stand in the JSON object `sampling_parameters`, and is a keyword of the Python clients. Those with a tensor
type are also inputs of the ensemble, of shape `[B, 1]`, or `[B, n]` for a list. Null means unset. A misspelt option,
or two different values for one, is an error.

{_table(("Option", "Tensor", "Values", "Default", "Meaning"), option_rows)}
## Settings of the server

They live in `model_repository/llm/1/model.json`, a JSON object whose `format_version` is {settings.FORMAT_VERSION}. \
Each is also a variable
(`BULKHEAD_MODEL_ID`) and a flag of `serve`, `init` and `doctor` (`--model-id`). Flags override variables, which
override the file. An unknown key is an error. Those from `json_output` on belong to `serve` and the gateway, and have
no place in the file; the stock tritonserver takes its own flags.

{_table(("Setting", "Values", "Default", "Meaning"), setting_rows)}
`BULKHEAD_CACHE` (by default `~/.cache/bulkhead`) must be writable. It holds model records, compiled kernels and passed
checks, all of which can be deleted. `HF_TOKEN`, `HF_HUB_CACHE` and `HF_HUB_OFFLINE` work as usual. `NUMBA_NUM_THREADS`
sets the threads of each CPU rank.
"""


if __name__ == "__main__":
    if "--print" in sys.argv:
        print(page(), end="")
    else:
        root = Path(__file__).parent.parent
        (root / "docs/reference.md").write_text(page())
        shutil.rmtree(root / "model_repository")
        write_files(root / "model_repository", repository_files(settings.Settings()))
