"""What a network ends in: the form, scale and order of its scores."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from kdjax.errors import KdjaxError, abridge
from kdjax.losses.linear import HiddenLogits

Ending = Literal["logits", "softmax", "sigmoid", "standardised"]
"""`logits` are taken as they are."""
_KEYS = ("logits", "logit", "out", "output", "scores", "probs", "probabilities")


def unpack(outputs: Any) -> tuple[Any, dict[str, Any]]:
    """The scores, and any named features, in what a model returned."""
    scores, features = _split_outputs(outputs)
    if not (hasattr(scores, "shape") or isinstance(scores, HiddenLogits)):
        returned = type(outputs).__name__
        if scores is not outputs:
            returned += f" with {type(scores).__name__} in place of its logits"
        raise KdjaxError(
            f"the model returns {returned}; wrap it in a module that returns the logits as one "
            "array: alone, first in a tuple, or under the key or attribute `logits`"
        )
    return scores, features


def _split_outputs(outputs: Any) -> tuple[Any, dict[str, Any]]:
    if hasattr(outputs, "logits"):
        features = getattr(outputs, "features", None)
        return outputs.logits, dict(features) if isinstance(features, Mapping) else {}
    if isinstance(outputs, tuple | list) and outputs:
        has_features = len(outputs) > 1 and isinstance(outputs[1], Mapping)
        return outputs[0], dict(outputs[1]) if has_features else {}
    if not isinstance(outputs, Mapping):
        return outputs, {}
    for key in outputs if len(outputs) == 1 else _KEYS:
        if key in outputs:
            others = {name: x for name, x in outputs.items() if name != key and hasattr(x, "shape")}
            return outputs[key], others
    raise KdjaxError(f"the model returns {abridge(outputs)}; give its scores the key `logits`")


def are_probabilities(scores: np.ndarray) -> bool:
    values = np.asarray(scores, np.float32)
    values = values[~np.isnan(values)]
    return bool(values.size and values.min() >= 0 and values.max() <= 1 + 1e-3)


def undo(scores: Any, ending: Ending) -> Any:
    """Float32 scores as they were before a softmax or sigmoid, with at least one column."""
    xp, tiny = scores.__array_namespace__(), np.finfo(np.float32).tiny
    if ending == "softmax":
        scores = xp.log(xp.maximum(scores, tiny))
    elif ending == "sigmoid":
        scores = xp.log(xp.maximum(scores, tiny)) - xp.log(xp.maximum(1 - scores, 2.0**-25))
    return xp.reshape(scores, (scores.shape[0], 1)) if scores.ndim == 1 else scores


def best_order(agreement: np.ndarray, margin: float) -> np.ndarray:
    """The column for each row that agrees most in all. Moving one must gain the margin."""
    if (agreement.diagonal() + margin >= agreement.max(1)).all():
        return np.arange(len(agreement))
    from scipy.optimize import linear_sum_assignment  # slow to import

    return linear_sum_assignment(agreement + margin * np.eye(len(agreement)), maximize=True)[1]
