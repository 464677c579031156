"""The `bulkhead` command."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from bulkhead import batch_file, tgi_launcher
from bulkhead.async_client import DEFAULT_CONCURRENCY, DEFAULT_URL, AsyncClient
from bulkhead.client import Client
from bulkhead.flags import with_flags
from bulkhead.process import run_stock
from bulkhead.repository import backend_entry_point, model_name, repository_files, write_files
from bulkhead.screen import Screen, console
from bulkhead.tritonserver import Tritonserver, check_shared_memory
from bulkhead.wire import Prompt
from llm_python.contract import lifetime, options, settings
from llm_python.contract.errors import BulkheadError, InvalidRequestError, SetupError, quote
from llm_python.contract.resolver import resolve_model
from llm_python.contract.settings import Settings, load_settings

app = typer.Typer(
    help="A streaming LLM server on NVIDIA Triton.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Flags = dict[str, Any]
Url = Annotated[str, typer.Option(help="The server's gRPC address.")]
Model = Annotated[str, typer.Option(help="The ensemble's name in Triton.")]
Parameters = Annotated[str, typer.Option(metavar="JSON", help="Any other options, as a JSON object.")]
System = Annotated[str | None, typer.Option(help="A system message to start the chat with.")]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_REPEATED = ["cors_allow_origin"]
_with_settings = with_flags(Settings, settings.ALIASES, repeated=_REPEATED)
_with_options = with_flags(options.Options, options.ALIASES, ("max_tokens", *_SAMPLING, "stop_words"), ["stop_words"])


def _settings(flags: Flags) -> Settings:
    """With absolute paths, because model.json is read from another working directory."""
    given = load_settings(flags=flags)
    paths = {name: getattr(given, name) for name in ("model_id", "chat_template")}
    return given.model_copy(
        update={name: os.path.abspath(path) for name, path in paths.items() if path and os.path.exists(path)}
    )


def _options(flags: Flags, parameters: str) -> Flags:
    return options.parse_options([flags, options.read_parameters(os.fsencode(parameters))]).model_dump(
        mode="json", exclude_unset=True
    )


@app.command()
@with_flags(Settings, settings.ALIASES, (), _REPEATED, tgi_launcher.FLAGS, tgi_launcher.SHORT_FLAGS)
def serve(
    flags: Flags, verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False
) -> None:
    """Start tritonserver and the HTTP gateway. Each flag is also a variable, such as BULKHEAD_MODEL_ID."""
    from bulkhead.launcher import Launcher  # FastAPI is slow to import, and few commands need it

    chosen = _settings(tgi_launcher.translate(flags))
    screen = Screen(verbose, chosen.json_output)
    try:
        asyncio.run(Launcher(chosen, screen).run())
    except BulkheadError as error:
        screen.fail(str(error))
        raise typer.Exit(1) from None


@app.command()
@with_flags(
    Settings, {}, ("hostname", "port", "api_key", "cors_allow_origin", "payload_limit", "json_output"), _REPEATED
)
def gateway(
    flags: Flags,
    url: Url = DEFAULT_URL,
    model: Annotated[
        list[str] | None, typer.Option(help="An ensemble's name in Triton. Repeat it for several.")
    ] = None,
    metrics_url: Annotated[str, typer.Option(help="Where /metrics comes from.")] = "http://127.0.0.1:8002/metrics",
) -> None:
    """Run the HTTP gateway alone, in front of a Triton that serves the ensemble."""
    from bulkhead.gateway.server import serve_alone

    asyncio.run(
        serve_alone(load_settings(flags=flags), [AsyncClient(url, name) for name in model or ["ensemble"]], metrics_url)
    )


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def tritonserver(context: typer.Context) -> None:
    """Run the stock tritonserver with Bulkhead's backend in place. All arguments go to it."""
    check_shared_memory()
    raise typer.Exit(asyncio.run(run_stock(Tritonserver.find(), context.args)))


@app.command()
@with_flags(
    Settings, settings.ALIASES, [name for name in Settings.model_fields if name not in settings.LAUNCHER_SETTINGS]
)
def init(
    flags: Flags,
    folder: Annotated[Path, typer.Argument(help="Where to write model_repository/ and backends/.")],
    name: Annotated[
        str | None, typer.Option(help="A prefix for the models, so that several LLMs share a repository.")
    ] = None,
) -> None:
    """Write a model repository and a backend directory for an existing Triton. Nothing is overwritten."""
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise SetupError(f"name is {quote(name)}: use up to 100 letters, digits, dots, dashes and underscores")
    models = repository_files(_settings(flags), name, recorded=True)
    files = {f"model_repository/{path}": text for path, text in models.items()}
    write_files(folder, files | {"backends/llm_python/model.py": backend_entry_point(recorded=True)})
    console.print(
        f"Wrote the model {model_name('ensemble', name)}. Serve it with:\n"
        f"  bulkhead tritonserver --model-repository {folder / 'model_repository'}\n"
        f"For your own Triton, copy {folder / 'backends'}/* to its backends, and the models to its repository."
    )


@app.command()
@with_flags(Settings, {}, ("model_id", "revision"))
def download(flags: Flags) -> None:
    """Fetch the files that a model needs, and only those, for use with no network."""
    chosen = _settings(flags)
    resolve_model(chosen, refresh=True)
    console.print(f"{chosen.model_id} is ready to be served with no network.")


@app.command()
@_with_settings
def doctor(flags: Flags) -> None:
    """Check driver, CUDA, collectives, kernels, memory and model against each other, and say what to change."""
    chosen, server = _settings(flags), Tritonserver.find()
    check_shared_memory()
    with tempfile.TemporaryDirectory(prefix="bulkhead-") as scratch, contextlib.closing(Screen()) as screen:
        Path(scratch, "model.json").write_text(chosen.to_file())
        resolve_model(chosen, refresh=True)
        command = lifetime.python("llm_python.supervisor.doctor", f"{scratch}/model.json")
        environment = {key: value for key, value in server.environment().items() if key not in settings.VARIABLES}
        with subprocess.Popen(command, stderr=subprocess.PIPE, errors="replace", env=environment) as child:
            for line in child.stderr or ():
                screen.read(line.rstrip("\n"))
        if screen.error or not screen.summary:
            raise SetupError(screen.failure(f"the examination {lifetime.describe_exit(child.returncode)}"))
        screen.show_summary({"tritonserver": str(server.binary), "/dev/shm": "has room"})
    if child.returncode:
        raise SetupError(
            "the server would start, but slower; update torch, numba and the driver, and report the kernel"
        )
    console.print("All checks passed.")


@app.command()
@_with_options
def generate(
    flags: Flags,
    prompt: Annotated[str | None, typer.Argument(help="The text to continue; - reads it from standard input.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    images: Annotated[list[Path] | None, typer.Option("--image", help="An image file; may be repeated.")] = None,
    file: Annotated[
        Path | None, typer.Option("--input", help="A JSON Lines file of requests, in place of a prompt.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Append the file's results here, and skip rows already there.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="The file's requests in flight.")] = DEFAULT_CONCURRENCY,
    parameters: Parameters = "",
    url: Url = DEFAULT_URL,
    model: Model = "ensemble",
) -> None:
    """Stream an answer over gRPC, or run a file of requests."""
    chosen = _options(flags, parameters)
    if images and (file or "image" in chosen):
        raise InvalidRequestError("--image goes with a prompt; in --input and --parameters, give image as data URLs")
    if (prompt is None) == (file is None) or (output and not file) or (chat and file):
        raise InvalidRequestError("give either a prompt, with or without --chat, or --input, with or without --output")
    with Client(url, model) as client:
        if file:
            rows = batch_file.read_rows(file, chosen)
            if failed := batch_file.run_file(client, rows, output, concurrency):
                raise InvalidRequestError(f"{failed} of {len(rows)} rows have an error in place of an answer")
            return
        text = sys.stdin.read() if prompt == "-" else str(prompt)
        _print_answer(client, [{"role": "user", "content": text}] if chat else text, {"image": images} | chosen)


@app.command()
@_with_options
def chat(
    flags: Flags, system: System = None, parameters: Parameters = "", url: Url = DEFAULT_URL, model: Model = "ensemble"
) -> None:
    """Talk to the model. Ctrl-C stops an answer, /reset forgets the conversation, and Ctrl-D leaves."""
    chosen = _options(flags, parameters)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    with Client(url, model) as client:
        client.health()
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "").strip()
            except EOFError:
                return
            if line == "/reset":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    messages = [*asked, {"role": "assistant", "content": _print_answer(client, asked, chosen)}]
                except KeyboardInterrupt:
                    print()
                except BulkheadError as error:
                    console.print(f"error: {error}")


@app.command()
def bench(
    url: Annotated[str, typer.Option(help="A server that speaks OpenAI.")] = "http://127.0.0.1:3000",
    workload: Annotated[str, typer.Option(help="single, batch, long, shared, edit, or a JSON Lines file.")] = "single",
    concurrency: Annotated[str, typer.Option(help="Requests in flight at each load, such as 1,4,16.")] = "",
    rate: Annotated[str, typer.Option(help="Requests a second at each load, arriving at random.")] = "",
    requests: Annotated[int | None, typer.Option(min=1, help="At each load. By default, two rounds or 30 s.")] = None,
    model: Annotated[str | None, typer.Option(help="By default the first that the server lists.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="BULKHEAD_API_KEY")] = None,
    output: Annotated[Path, typer.Option(help="The folder for results.json and latency.png.")] = Path("bench"),
) -> None:
    """Load-test a running server, and show its throughput and latency."""
    from bulkhead.bench import load, run  # aiohttp is slow to import

    asyncio.run(run.bench(load.Endpoint(url, model, api_key), workload, concurrency, rate, requests, output))


def _print_answer(client: Client, prompt: Prompt, chosen: Flags) -> str:
    if chosen.get("num_return_sequences", 1) > 1:
        raise InvalidRequestError("num_return_sequences is above 1: several answers need --input")
    pieces = []
    for part in client.stream(prompt, **chosen):
        pieces.append(part.text)
        print(part.text, end="\n" if part.finish_reason else "", flush=True)
        if part.finish_reason == "length" and "max_tokens" not in chosen:
            console.print(f"(stopped at {part.num_output_tokens} tokens; --max-tokens allows more)")
    return "".join(pieces)


def main() -> None:
    try:
        app()
    except BulkheadError as error:
        console.print(f"error: {error}")
        sys.exit(1)
