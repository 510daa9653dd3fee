"""From a model's name and options to its network."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import pydantic
from flax import linen, nnx

from kdjax import plugins
from kdjax.models.families import family_of
from kdjax.models.families.family import Family
from kdjax.models.families.resnet import CifarResNets
from kdjax.models.layers import Init
from kdjax.models.pure_module import PureModule, from_instance, from_linen, from_nnx, has_weights

MAX_PARAMETERS, MOST_FOR_LANGUAGE = 2**32, 2**37


class OwnCode(Family):
    """A user's `package.module:factory`."""

    examples = ()

    def factory(self, name: str) -> Callable[..., Any]:
        return plugins.resolve(name)

    def own_key(self, key: str) -> str:
        return CifarResNets().own_key(key)


def find_family(name: str) -> Family:
    return OwnCode() if plugins.is_import_path(name) else family_of(name)


def is_model_name(text: str) -> bool:
    """As against a path to weights."""
    is_import = re.fullmatch(r"(torch:)?[\w.]{2,}:[\w.]+", text) and not text.startswith("hf:")
    return bool(is_import or re.fullmatch(r"[\w-]+", text))


def is_untrained(model: Any) -> bool:
    """Whether it is a Flax module's class or factory, or an unbound Linen module."""
    is_definition = isinstance(model, linen.Module) and not has_weights(model)
    if isinstance(model, type):
        return issubclass(model, nnx.Module | linen.Module)
    return is_definition or inspect.isfunction(model) or isinstance(model, functools.partial)


def same_model(first: str, second: str) -> bool:
    """Whether two names, such as mobilenet_v2 and mobilenetv2_100, are of one architecture."""
    if plugins.is_import_path(first) or plugins.is_import_path(second):
        return first == second
    return repr(family_of(first).factory(first)) == repr(family_of(second).factory(second))


def name_in_version_1(name: str) -> str:
    """Today's name for what version 1 of the formats meant by `name`."""
    return f"cifar_{name}" if name in ("resnet26", "resnet152", "resnet200") else name


def build_module(
    name: str, options: dict[str, Any], example: jax.ShapeDtypeStruct, outputs: int, own: Any = None
) -> PureModule:
    """The network for a batch like `example`. `own` is what `name` stands for, if given."""
    if isinstance(own, nnx.Module | linen.Module):
        if options:
            raise ValueError("it is built already, so it takes no options; pass its class")
        return from_linen(own, example) if is_untrained(own) else from_instance(own, example)  # type: ignore[arg-type]
    factory = own or find_family(name).factory(name)
    assert factory is not None
    plugins.check_options(factory, options, name)
    given = plugins.accepted(
        factory,
        input_shape=jax.tree.leaves(example)[0].shape[1:],
        num_classes=outputs,
        num_outputs=outputs,
    )
    if plugins.is_import_path(name):
        return _from_factory(factory, given | options, example)

    def make(seed: int | None) -> nnx.Module:
        return factory(**given, init=Init(seed), **_typed(factory, options))

    network = from_nnx(make, make(None))
    most = MOST_FOR_LANGUAGE if find_family(name).predicts_tokens else MAX_PARAMETERS
    if sum(math.prod(array.shape) for array in network.shapes.params.values()) > most:
        raise ValueError(f"it has more than the limit of {most:,} parameters")
    return network


def _typed(factory: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """Checks a built-in model's options against its annotations."""
    parameters = plugins.parameters_of(factory)
    for name in options:
        if parameters[name].default is parameters[name].empty:
            raise ValueError(f"{name} comes from the run, not from the options; remove it")
    fields: dict[str, Any] = {name: (parameters[name].annotation, ...) for name in options}
    return dict(pydantic.create_model("Options", **fields)(**options)) if options else {}


def _from_factory(
    factory: Callable[..., Any], options: dict[str, Any], example: jax.ShapeDtypeStruct
) -> PureModule:
    def build(seed: int) -> Any:
        return factory(**options, **plugins.accepted(factory, rngs=nnx.Rngs(seed)))

    made = []

    def sketch() -> nnx.Module | None:
        made.append(build(0))
        return made[0] if isinstance(made[0], nnx.Module) else None

    if (blank := nnx.eval_shape(sketch)) is not None:
        return from_nnx(build, blank)
    if isinstance(made[0], linen.Module):
        return from_linen(made[0], example)
    raise ValueError(
        f"its factory returned a {type(made[0]).__name__}, not a Flax NNX or Linen module; "
        "a PyTorch teacher is written torch:package.module:factory"
    )
