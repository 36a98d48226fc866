"""The arguments and options that several commands take."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from seewhy.options import RuntimeOptions


@contextmanager
def convert_usage_errors() -> Iterator[None]:
    """Report a ValueError from checking an option as a usage error."""
    try:
        yield
    except ValueError as error:
        raise BadParameter(str(error)) from error


def validate_with(parser_name: str) -> Callable[[Any], Any]:
    """Return a callback that checks a value with the library's "module:function".

    The function is imported only for a value that needs checking, because importing it may load PyTorch.
    """

    def validate_value(value: Any) -> Any:
        for element in value if isinstance(value, list) else [value]:
            if element not in (None, "auto"):
                with convert_usage_errors():
                    resolve_name(parser_name)(element)
        return value

    return validate_value


def validate_choice(choices: Sequence[str]) -> Callable[[str | None], str | None]:
    def validate_value(value: str | None) -> str | None:
        if value is not None and value not in choices:
            raise BadParameter(f"choose from {', '.join(choices)}")
        return value

    return validate_value


def validate_rate(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise BadParameter("give a fraction between 0 and 1, such as 0.05")
    return value


Model = Annotated[str, Argument(metavar="MODEL", help="A model directory, or a timm name such as resnet18.a1_in1k.")]
ModelOrFile = Annotated[
    str, Argument(metavar="MODEL", help="A model directory, an exported .onnx file, or a timm name.")
]
Data = Annotated[str, Argument(metavar="DATA", help="A directory of class directories, or a CSV of path and label.")]
Sources = Annotated[list[str], Argument(metavar="SOURCE", help="Files, directories or globs.")]
ModelOutput = Annotated[str, Option("--output", "-o", metavar="MODEL", help="The directory to save the model in.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an unrelated fine-tuned or compressed model there.")]
Seed = Annotated[int, Option(min=0, max=2**32, metavar="N", help="Fixes every random choice.")]
Cache = Annotated[bool, Option(help="Reuse the features of images from previous runs.")]

# The flag of each field of `RuntimeOptions` that the command line offers.
_RUNTIME_FLAGS = {
    "img_size": Annotated[
        int | None, Option(min=8, max=4096, metavar="PIXELS", help="The input's size, for a timm model.")
    ],
    "batch_size": Annotated[int | None, Option("--batch-size", "-b", min=1, metavar="N", help="Images in one pass.")],
    "workers": Annotated[int | None, Option("--workers", "-j", min=0, metavar="N", help="Threads that decode images.")],
    "device": Annotated[str | None, Option(metavar="NAME", help="cpu, cuda, cuda:1 or mps; by default the fastest.")],
    "amp": Annotated[bool, Option("--amp", help="Use mixed precision: often faster, and results change slightly.")],
}


def add_runtime_options[Command: Callable[..., None]](*names: str) -> Callable[[Command], Command]:
    """Give a command the flags of the named `RuntimeOptions`, by default all. It receives them as `**options`."""

    def add_flags(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD
        ]
        for name in names or _RUNTIME_FLAGS:
            annotation = _RUNTIME_FLAGS[name]
            default = getattr(RuntimeOptions, name)
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return add_flags
