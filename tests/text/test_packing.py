import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from kdjax.backends.mesh import Devices
from kdjax.config.training import AugmentConfig
from kdjax.data.loader import Loader
from kdjax.data.text.packing import NO_TEXT, in_blocks, pack, pack_batches
from kdjax.data.text.texts import MASK
from kdjax.models.layers.dropout import Noise
from kdjax.training import Batch, Settings, Targets
from tests import helpers
from tests.text import tiny

SIZES = st.lists(st.integers(1, 20) | st.integers(1, 300), min_size=1, max_size=60)


def numbered(sizes):
    return [np.stack([1000 * n + np.arange(size)] * 2) for n, size in enumerate(sizes)]


@hypothesis.given(SIZES, st.sampled_from([1, 3, 8]))
def test_each_text_lies_whole_in_one_row(sizes, multiple):
    packed = pack(numbered(sizes), multiple=multiple)
    assert len(packed.ids) % multiple == 0 and (packed.owners != NO_TEXT).sum() == sum(sizes)
    for number, (start, size) in enumerate(zip(packed.starts, sizes, strict=True)):
        row, column = divmod(start, packed.ids.shape[1])
        own = jax.tree.map(lambda x: x[row, column : column + size].tolist(), packed[:4])  # noqa: B023
        assert own[2:] == (list(range(size)), [number] * size) and own[0][0] == 1000 * number


@hypothesis.given(SIZES, st.sampled_from([1, 4]))
def test_blocks_give_each_text_its_own_answer(sizes, multiple):
    def first_ids(block):
        assert len(block.ids) % multiple == len(block.starts) % multiple == 0
        return block.ids.ravel()[block.starts]

    found = in_blocks(first_ids, numbered(sizes), 256, multiple)
    assert found.tolist() == list(range(0, 1000 * len(sizes), 1000))


def test_real_batches_take_few_shapes_and_little_padding(shared):
    lines = (shared / "sst2/train.tsv").read_text().splitlines()[1:9601]
    sizes = np.reshape([len(line.split()) + 2 for line in lines], (-1, 32))
    packed = [pack(numbered(batch)) for batch in sizes]
    assert len({one.ids.shape for one in packed}) <= 4
    assert sizes.sum() / sum(one.ids.size for one in packed) > 0.8


@pytest.mark.parametrize("loss", ["hidden", "cosine", "minilm"])
def test_packing_changes_no_result_even_with_dropout(loss, tmp_path):
    tiny.saved(tmp_path)
    texts = ["", *tiny.reviews(7)[0]]
    model = tiny.opened(tmp_path, texts)
    tokens = model.model.preprocessing.tokenizer(np.array(texts, object)[:, None])
    features = {"features": [{"loss": loss, "weight": 1}]}
    recipe, state = helpers.recipe_and_state(model, model.model.output_shapes[1], features)

    @jax.jit
    def step(inputs):
        teacher, labels = model.model.portable(model.variables, inputs), np.arange(8) % 2
        batch = Batch(
            inputs, labels, np.arange(8) < 7, teacher, None, Settings(0.1, feature_weight=1.0)
        )
        return recipe.step(state, batch)

    tight, loose = step(pack(tokens, length=24)), step(pack(tokens, rows=3, length=128))
    assert tight[1]["feature_loss"] > 1e-4
    chex.assert_trees_all_close(tight, loose, atol=1e-5)


def test_accumulating_changes_no_result(tmp_path):
    tiny.saved(tmp_path, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = tiny.opened(tmp_path, texts := tiny.reviews(12, longest=50)[0])
    tokens, found = model.model.preprocessing.tokenizer(np.array(texts, object)[:, None]), []
    for parts in 1, 3:
        recipe, state = helpers.recipe_and_state(model, batch_size=12, accumulate=parts)
        inputs = jax.tree.map(lambda x: x[0], pack_batches([tokens], 1, parts))
        labels, teacher = np.arange(12) // 7, Targets(np.eye(12, 2, dtype="f"), {})
        found.append(
            jax.jit(recipe.step)(
                state, Batch(inputs, labels, labels >= 0, teacher, None, Settings(0.1))
            )
        )
    chex.assert_trees_all_close(*found, atol=1e-5)


def test_dropout_is_even_and_unrelated_between_rows_channels_and_places():
    noise = Noise(np.zeros(2000, np.uint32)).at(np.arange(2000))
    first, second = (np.array(noise.at(n).drop(np.ones((2000, 256)), 0.25)) for n in (1, 2))
    assert abs(first.mean() - 1) < 0.005 and abs((first == 0).mean() - 0.25) < 0.005
    for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01


def test_an_edit_depends_on_the_example_and_view_alone():
    data = tiny.dataset(texts := tiny.reviews(300)[0])
    loader = Loader(
        data.train, data.modality, Devices.first(), 1, AugmentConfig(mask=0.1, replace=0.2)
    )

    def view(number, size):
        return [
            x
            for rows, batch in loader.in_order(size, number)
            for x in batch[0, : rows.stop - rows.start, 0]
        ]

    assert view(0, 7) == view(0, 300) != view(1, 300)
    before, after = (np.array(" ".join(one).split()) for one in (texts, view(0, 300)))
    assert (after == MASK).mean() == pytest.approx(0.1, abs=0.02)
    assert (after != before).mean() == pytest.approx(0.29, abs=0.03)
