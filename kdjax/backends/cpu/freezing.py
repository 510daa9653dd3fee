"""Inference with weights that do not change.

It works on a model's trace, so it serves any module. Batch norm is folded into the convolution
before it, the weights are prepared once, and bias, shortcut and ReLU go into the kernel.
"""

import collections
import dataclasses
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kdjax import storage
from kdjax.backends.cpu import convolution_plans as plans
from kdjax.backends.cpu.calls import Window
from kdjax.backends.cpu.convolution import window_of
from kdjax.backends.cpu.substitution import substitute_for
from kdjax.backends.cpu.traces import Step, Trace

# What may follow a convolution, by its turn. Those of one turn may repeat, but for the shortcut.
_TURNS = {"mul": 0, "add": 0, "sub": 0, "shortcut": 1, "max": 2, "min": 3}


@dataclasses.dataclass
class _Fusion:
    """A convolution, and the steps after it that its kernel takes over."""

    convolution: Step
    window: Window
    followers: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    """Each one's kind, and its other operand."""

    @property
    def shortcut(self) -> int | None:
        return dict(self.followers).get("shortcut")

    def fold(self, known: dict[int, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the ending that give what all the steps would."""
        weights = known[self.convolution.inputs[1]]
        scale = np.ones(weights.shape[-1], np.float32)
        bias = np.zeros(weights.shape[-1], np.float32)
        low, high = -np.inf, np.inf
        for kind, operand in self.followers:
            value = None if kind == "shortcut" else np.ravel(known[operand])
            if kind == "mul":
                scale, bias = scale * value, bias * value
            elif kind in ("add", "sub"):
                bias = bias + value if kind == "add" else bias - value
            elif value is not None:
                low, high = (
                    (max(low, value[0]), high) if kind == "max" else (low, min(high, value[0]))
                )
        return weights * scale, plans.ending(bias, low, high)


class _Program:
    """A function of weights and inputs, compiled for one shape of input."""

    def __init__(
        self, function: Callable[..., Any], variables: Any, inputs: Any, options: dict[str, Any]
    ) -> None:
        self._trace = trace = Trace(function, variables, inputs)
        self._weights = trace.arguments[: len(jax.tree.leaves(variables))]
        self._inputs = trace.arguments[len(self._weights) :]
        self._once, moving = trace.split(self._weights)
        self._fixed = {
            *self._weights,
            *trace.constants,
            *(n for step in self._once for n in step.outputs),
        }
        self._steps = self._fuse(moving)
        self._fusions = {step: fusion for step, fusion in self._steps.items() if fusion}
        plain = [name for step, fusion in self._steps.items() if not fusion for name in step.inputs]
        self._passed = sorted({*plain, *trace.results} & self._fixed - trace.constants.keys())
        self.run = jax.jit(self._run, **options)

    def prepare(self, variables: Any, kept: dict[str, jax.Array]) -> Any:
        """What `run` needs of these weights. `kept` shares the large arrays between shapes."""
        known = dict(zip(self._weights, map(np.array, jax.tree.leaves(variables)), strict=True))
        known = Trace.on_host(self._once, known | self._trace.constants)
        prepared = []
        for fusion in self._fusions.values():
            weights, ending = fusion.fold(known)
            kernel = plans.kernel_for(fusion.window, *weights.shape[2:])
            if (key := storage.fingerprint(weights, kernel)) not in kept:
                kept[key] = jax.device_put(plans.prepare(weights, fusion.window))
            prepared.append((kept[key], ending))
        return jax.device_put(([known[name] for name in self._passed], prepared))

    def _run(self, constants: Any, inputs: Any) -> Any:
        passed, prepared = constants[0], iter(constants[1])
        known = dict(
            zip([*self._passed, *self._inputs], [*passed, *jax.tree.leaves(inputs)], strict=True)
        )
        known |= self._trace.constants
        for step, fusion in self._steps.items():
            if fusion:
                x, shortcut = known[fusion.convolution.inputs[0]], known.get(fusion.shortcut or -1)
                channels = step.equation.outvars[0].aval.shape[-1]
                results = [plans.forward(x, *next(prepared), shortcut, fusion.window, channels)]
            elif substitute := substitute_for(step.equation):
                results = [substitute(*(known[name] for name in step.inputs))]
            else:
                results = step.apply(known)
            known.update(zip(step.outputs, results, strict=True))
        return self._trace.structure.unflatten([known[name] for name in self._trace.results])

    def _fuse(self, steps: list[Step]) -> dict[Step, _Fusion | None]:
        """The steps that are left. A fusion stands where the last of its steps stood."""
        users = collections.defaultdict(list)
        for step in steps:
            for name in step.inputs:
                users[name].append(step)
        left: dict[Step, _Fusion | None] = dict.fromkeys(steps)
        for step in steps:
            window = window_of(step.equation)
            is_frozen = (
                window and step.inputs[1] in self._fixed and step.inputs[0] not in self._fixed
            )
            if not (window and is_frozen and step.equation.outvars[0].aval.dtype == np.float32):
                continue
            fusion, last = _Fusion(step, window), step
            while len(users[name := last.outputs[0]]) == 1 and name not in self._trace.results:
                (user,) = users[name]
                if left.get(user, True) or not (follower := self._follower(fusion, name, user)):
                    break
                fusion.followers.append(follower)
                del left[last]
                last = user
            left[last] = fusion
        return left

    def _follower(self, fusion: _Fusion, name: int, step: Step) -> tuple[str, int] | None:
        """How a step that uses the value `name` can join a fusion, if it can."""
        kind, position = step.equation.primitive.name, step.inputs.index(name)
        if kind not in _TURNS or (kind == "sub" and position):
            return None
        other, shape = step.inputs[1 - position], step.equation.invars[1 - position].aval.shape
        whole = fusion.convolution.equation.outvars[0].aval.shape
        if other not in self._fixed:
            kind, fits = "shortcut", kind == "add" and shape == whole and not fusion.shortcut
        else:
            fits = math.prod(shape if kind in ("max", "min") else shape[:-1]) == 1
        in_turn = all(_TURNS[before] <= _TURNS[kind] for before, _ in fusion.followers)
        return (
            (kind, other)
            if fits and in_turn and step.equation.outvars[0].aval.shape == whole
            else None
        )


def freeze(
    function: Callable[[Any, Any], Any], **options: Any
) -> Callable[[Any], Callable[[Any], Any]]:
    """As `Backend.freeze`."""
    programs: dict[Any, _Program] = {}
    lock = threading.Lock()

    def bind(variables: Any) -> Callable[[Any], Any]:
        kept: dict[str, jax.Array] = {}
        bound: dict[Any, Callable[[Any], Any]] = {}

        def run(inputs: Any) -> Any:
            key = tuple((x.shape, x.dtype) for x in jax.tree.leaves(inputs))
            with lock:
                if key not in programs:
                    programs[key] = _Program(function, variables, inputs, options)
                if key not in bound:
                    bound[key] = functools.partial(
                        programs[key].run, programs[key].prepare(variables, kept)
                    )
            return bound[key](inputs)

        return run

    return bind
