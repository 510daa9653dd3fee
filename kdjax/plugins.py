"""Users' own code, named in a config as `package.module:name`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kdjax.errors import KdjaxError, first_line, suggest


def is_import_path(name: str) -> bool:
    return ":" in name


def resolve(path: str) -> Callable[..., Any]:
    """Imports `package.module:name`, looking in the working directory as `python -m` does."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise KdjaxError(
            f"cannot import {path} ({first_line(error)}); write package.module:name "
            "for a module that is installed or in the working directory"
        ) from error


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    # The metaclass of NNX modules hides their constructors' signatures.
    target = getattr(function, "func", function)
    target = target.__init__ if inspect.isclass(target) else function
    return inspect.signature(target).parameters


def accepts(function: Callable[..., Any], name: str) -> bool:
    return name in parameters_of(function)


def accepted(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Those of the offered keyword arguments that `function` asks for by name."""
    return {name: value for name, value in offered.items() if accepts(function, name)}


def check_options(function: Callable[..., Any], options: Mapping[str, Any], owner: str) -> None:
    """Refuses options that `function` does not take."""
    parameters = parameters_of(function)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for option in options.keys() - parameters.keys():
        optional = [name for name, given in parameters.items() if given.default is not given.empty]
        raise KdjaxError(f"{owner} has no option {option}; {suggest(option, optional)}")
