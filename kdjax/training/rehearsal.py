"""Finds a combination that cannot work before any training starts."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from kdjax import plugins
from kdjax.behaviour import Behaviour
from kdjax.config.training import TrainConfig
from kdjax.errors import KdjaxError, first_line
from kdjax.losses.linear import HiddenLogits
from kdjax.models.layers import Context, Outputs
from kdjax.models.pure_module import Variables
from kdjax.teachers.teacher import Teacher
from kdjax.training.batch import Batch, Settings
from kdjax.training.step import Recipe


def rehearse(recipe: Recipe, start: Callable[[], Variables]) -> tuple[Recipe, list[Behaviour]]:
    """Traces what could fail. With a user's code, that is the whole step, from `start`.

    Returns:
        The recipe, which now differs from any that was compiled for an earlier form of that code,
        and what the code computes.
    """
    objective, model = recipe.objective, recipe.model
    names = [*objective.methods]
    culprit = " with ".join(names)
    try:
        jax.eval_shape(functools.partial(_terms, recipe))
        if not any(map(plugins.is_import_path, [model.name, *names])):
            return recipe, []
        culprit = f"{model.name} in training"
        given = recipe.init(start(), 0), _made_up_batch(recipe)
        step = Behaviour.of(recipe.step, *given, part=lambda outputs: outputs[1])
    except KdjaxError:
        raise
    except Exception as error:  # a user's code can raise anything
        raise KdjaxError(f"cannot use {culprit}: {first_line(error)}") from error
    marked = dataclasses.replace(objective, own_code=step.program)
    return dataclasses.replace(recipe, objective=marked), [step]


def check_methods(recipe: Recipe, train: TrainConfig) -> None:
    objective, part = recipe.objective, train.batch_size // train.accumulate
    for name, method in objective.methods.items():
        if method.couples_rows and train.accumulate > 1:
            raise KdjaxError(
                f"{name} compares the rows of the whole batch, which accumulation takes apart; "
                "set train.accumulate=1"
            )
        if method.couples_rows and part < 2:
            raise KdjaxError(f"{name} compares the rows of a batch; raise train.batch_size")
        if plugins.accepts(method.loss, "labels") and train.augment.mixes:
            raise KdjaxError(
                f"{name} needs one label for each example, and mixup and cutmix give two; "
                "remove them, or use kl"
            )


def check_token_features(recipe: Recipe, teacher: Teacher) -> None:
    """They are compared where the student's batch was packed, so the teacher's must lie alike."""
    model = recipe.model
    for pair, *_ in recipe.objective.pairs:
        kinds = {pair.student in model.token_features, pair.teacher in teacher.token_features}
        if kinds == {False}:
            continue
        if len(kinds) > 1 or not recipe.objective.methods[pair.loss].takes_tokens:
            raise KdjaxError(
                f"{pair.loss} cannot compare {pair.student} with {pair.teacher}; use hidden, "
                "cosine or minilm on two layers, or match `pooled` or `mean`"
            )
        tokenizers = teacher.tokenizer, model.preprocessing.tokenizer
        if len({tokenizer and tokenizer.fingerprint for tokenizer in tokenizers}) > 1:
            raise KdjaxError(
                "layers are compared token by token, but the two models' tokenizers or limits "
                "differ; match `pooled` or `mean`, or use student.from_teacher"
            )
        if model.is_packed and recipe.accumulate > 1:
            raise KdjaxError(
                "layers are compared on whole batches of texts; set train.accumulate=1"
            )


def _made_up_batch(recipe: Recipe) -> Batch:
    rows, task = 3 * recipe.accumulate, recipe.objective.task

    def waves(*shape: int) -> np.ndarray:
        return np.cos(np.arange(rows * np.prod(shape), dtype=np.float32)).reshape(rows, *shape)

    features = {pair.teacher: waves(*shape) for pair, _, shape in recipe.objective.pairs}
    steps = recipe.model.preprocessing
    batch = Batch(
        inputs=jax.tree.map(lambda x: x.repeat(recipe.accumulate, 0), steps.probe()),
        labels=task.answers(waves(len(task.names))[::-1]).astype(task.blank(0).dtype),
        mask=np.ones(rows, bool),
        teacher=Outputs(3 * waves(len(task.names)), features),
        settings=Settings(learning_rate=0.1, feature_weight=1.0),
    )
    if not steps.inputs.is_sequence:
        return batch
    return batch._replace(
        labels=np.full(rows, steps.shape[1]),
        teacher=Outputs(HiddenLogits(waves(steps.shape[1], rows), None), features),
        teacher_head=waves(len(task.names)).T,
    )


def _terms(recipe: Recipe) -> object:
    objective, batch = recipe.objective, jax.tree.map(jnp.asarray, _made_up_batch(recipe))
    rows = len(batch.labels)
    features = {pair.student: jnp.zeros((rows, *shape)) for pair, shape, _ in objective.pairs}
    logits, head = batch.teacher.logits, batch.teacher_head
    outputs = Outputs(logits if head is None else logits._replace(head=head), features)
    key = jax.random.key(0)
    adapted, _ = objective.adapt(objective.adapters.shapes, outputs, batch, key, Context())
    return objective(outputs, adapted, batch, Context())
