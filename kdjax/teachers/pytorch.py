"""Any PyTorch module as a teacher, run by PyTorch."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kdjax import backends, plugins, storage
from kdjax.behaviour import Behaviour, environment, summarise
from kdjax.config.schema import TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.errors import KdjaxError, first_line, needs_extra
from kdjax.formats.model_folder import check_fit
from kdjax.formats.pretrained import Stated
from kdjax.formats.saved_tensors import read_tensors
from kdjax.models.layers import Outputs
from kdjax.tasks.endings import unpack
from kdjax.teachers.host import HostTeacher

with needs_extra("torch", "a PyTorch teacher"):
    import torch
    from torch.utils.flop_counter import FlopCounterMode


class TorchTeacher(HostTeacher):
    """Its features are its submodules' outputs by their names, and `pooled`, which its head reads.

    Images that are standardised for it come channels first.
    """

    def __init__(
        self,
        section: TeacherConfig,
        data: Dataset,
        precision: str,
        module: Any = None,
        stated: Stated | None = None,
    ) -> None:
        super().__init__(section, data, stated)
        self._precision, self._device = precision, backends.current().torch_device(torch)
        try:
            if module is None:
                module = _build(section, self.outputs)
            elif section.is_object:  # the user's own must keep its device and mode
                module = copy.deepcopy(module)
            self._module = module.to(self._device).eval()
        except (RuntimeError, TypeError, AttributeError) as error:
            raise KdjaxError(f"cannot use {self.name}: {first_line(error)}") from error
        examples = data.train.read(np.arange(2))
        with FlopCounterMode(display=False) as counter, _Recorder() as recorder:
            probe = self._scores(examples, None)
        self._learn_outputs(probe, data)
        self.parameters = sum(parameter.numel() for parameter in self._module.parameters())
        self.flops = counter.get_total_flops() // len(examples)
        weights = map(_to_numpy, filter(torch.is_tensor, self._module.state_dict().values()))
        settings = self.name, repr(self._module), self.preprocessing, precision
        self.fingerprint = storage.fingerprint(
            *settings, probe.logits.round(3), *weights, *self._order
        )
        self.code = [
            Behaviour(
                environment=storage.fingerprint(environment(), torch.__version__, self._device),
                program=storage.fingerprint(recorder.calls),
                values=summarise(probe.logits),
            )
        ]

    def _call(self, inputs: np.ndarray, features: tuple[str, ...] | None) -> Outputs:
        x = self._tensor(inputs)
        if inputs.dtype == object and features is None:
            features = ("pooled",)  # the others lie as the module itself batched its texts
        names = (
            [name for name, _ in self._module.named_modules() if name]
            if features is None
            else [name for name in features if name != "pooled"]
        )
        found = {}
        last_linear: list[Any] = []

        def keep(name: str, module: Any, given: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) and output else output
            if torch.is_tensor(output) and output.ndim > 1:
                found[name] = _channels_last(output)

        def note(module: Any, given: Any, output: Any) -> None:
            last_linear[:] = given[0], output

        modules = {name: self._module.get_submodule(name) for name in names}
        hooks = [m.register_forward_hook(functools.partial(keep, n)) for n, m in modules.items()]
        linear = (one for one in self._module.modules() if isinstance(one, torch.nn.Linear))
        hooks += [one.register_forward_hook(note) for one in linear]
        half = self._precision != "float32"
        narrow = torch.autocast(
            self._device.type, getattr(torch, self._precision) if half else None, half
        )
        with torch.inference_mode(), narrow:
            outputs = self._module(x)
        for hook in hooks:
            hook.remove()
        scores = torch.as_tensor(unpack(outputs)[0])
        if features is None or "pooled" in features:
            ends_in_head = last_linear and last_linear[1].shape == scores.shape and scores.ndim == 2
            ends_in_head = ends_in_head and inputs.dtype != object
            found["pooled"] = _channels_last(last_linear[0] if ends_in_head else scores)
        return Outputs(_to_numpy(scores), found)

    def _tensor(self, inputs: np.ndarray) -> Any:
        if inputs.dtype == object:  # texts, which the module tokenises
            return inputs
        x = torch.from_numpy(inputs).to(self._device)
        x = x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 and self.preprocessing else x
        return x if x.is_floating_point() else x.long()


class _Recorder(torch.overrides.TorchFunctionMode):
    """Notes each operation and its settings, as a trace does for a JAX model."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = jax.tree.map(lambda x: x.shape if torch.is_tensor(x) else x, (args, kwargs))
        self.calls.append(re.sub("0x[0-9a-f]+", "", f"{call}{plain}"))
        return call(*args, **kwargs or {})


def _build(config: TeacherConfig, outputs: int) -> Any:
    path = str(config.model).removeprefix("torch:")
    factory = plugins.resolve(path)
    plugins.check_options(factory, config.options, path)
    module = factory(
        **plugins.accepted(factory, num_classes=outputs, num_outputs=outputs) | config.options
    )
    if config.weights:
        wanted = {name: np.broadcast_to(0, x.shape) for name, x in module.state_dict().items()}
        tensors = read_tensors(Path(config.weights), wanted.__contains__, config.weights_key)
        counters = {name: x for name, x in wanted.items() if name.endswith("num_batches_tracked")}
        check_fit(wanted, counters | tensors, config.weights)
        module.load_state_dict(
            {name: torch.from_numpy(np.array(x, _wide(x))) for name, x in tensors.items()}
        )
    return module


def _channels_last(tensor: Any) -> np.ndarray:
    return _to_numpy(tensor.movedim(1, -1) if tensor.ndim == 4 else tensor)


def _wide(array: np.ndarray) -> Any:
    return np.float32 if array.dtype.name == "bfloat16" else array.dtype


def _to_numpy(tensor: Any) -> np.ndarray:
    """A copy, as a later in-place ReLU may overwrite the tensor."""
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()
