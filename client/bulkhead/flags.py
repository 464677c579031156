"""Command-line flags, made from the declarations of settings and options."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import typer
from pydantic import BaseModel

Command = Callable[..., None]


def with_flags(
    model: type[BaseModel], aliases: Mapping[str, str], names: Iterable[str] = (), repeated: Iterable[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command a flag for each field. Its first parameter gets those that were used, for the model to check."""
    fields = {name: model.model_fields[name] for name in names or model.model_fields}
    flags = []
    for name, field in fields.items():
        spellings = [f"--{word.replace('_', '-')}" for word in (name, *(a for a in aliases if aliases[a] == name))]
        kind: Any = bool if field.annotation is bool else list[str] if name in repeated else str
        default = f" Default: {field.default}." if field.default else ""
        option = typer.Option(
            *spellings,
            help=f"{field.description}{default}",
            show_default=False,
            metavar="" if kind is bool else "VALUE",
        )
        flags.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
            )
        )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in fields}
            command({name: value for name, value in given.items() if value is not None}, **arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *flags]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
