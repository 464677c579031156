"""Command-line flags, made from the declarations of settings and options."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import typer
from pydantic import BaseModel

Command = Callable[..., None]


def with_flags(
    model: type[BaseModel],
    aliases: Mapping[str, str],
    names: Iterable[str] = (),
    repeated: Iterable[str] = (),
    hidden: Mapping[str, bool] = {},
    short: Mapping[str, str] = {},
) -> Callable[[Command], Command]:
    """Gives a command a flag for each field. Its first parameter gets those that were used, for the model to check.

    `hidden` names more flags, which the help leaves out, and says of each whether it is a switch.
    """
    fields = {name: model.model_fields[name] for name in names or model.model_fields}
    flags = []
    for name in (*fields, *hidden):
        field = fields.get(name)
        spellings = [f"--{word.replace('_', '-')}" for word in (name, *(a for a in aliases if aliases[a] == name))]
        is_switch = field.annotation is bool if field else hidden[name]
        kind: Any = bool if is_switch else list[str] if name in repeated else str
        default = f" Default: {field.default}." if field and field.default else ""
        option = typer.Option(
            *spellings,
            *filter(None, [short.get(name)]),
            help=f"{field.description}{default}" if field else None,
            hidden=not field,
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
            given = {name: arguments.pop(name) for name in (*fields, *hidden)}
            command({name: value for name, value in given.items() if value is not None}, **arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *flags]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
