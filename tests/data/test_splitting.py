import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from kdjax import KdjaxError
from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Source, Split
from kdjax.data.description import describe
from kdjax.data.splitting import Splitter
from tests import helpers

IMAGES = helpers.images(700, (4, 4, 1))


def hold_out(split, amount, seed, purpose):
    return Splitter(DataConfig(source="demo", seed=seed)).hold_out(split, amount, purpose)


def held(rows, amount=0.1, seed=0):
    split = Split.whole(Source.of(IMAGES[rows]), helpers.numbered(3), np.array(rows) % 3, "x")
    return [set(np.array(rows)[part.rows]) for part in hold_out(split, amount, seed, "testing")]


@hypothesis.given(st.lists(st.integers(0, 699), max_size=60), st.integers(0, 9))
def test_an_examples_side_depends_on_no_other_example(more, seed):
    rest, test = held(range(600), seed=seed)
    rest_now, test_now = held([*more, *range(599, -1, -1)], seed=seed)
    assert (rest <= rest_now, test <= test_now, rest_now & test_now) == (True, True, set())
    assert 35 < len(test) < 85


@pytest.mark.parametrize("amount", [0.1, 60])
def test_copies_stay_on_one_side(amount):
    assert held([*range(600)] * 2, amount) == held(range(600), amount)


def test_equal_rows_of_a_table_with_few_possible_rows_are_not_copies():
    table = np.random.default_rng(0).integers(2, size=(4000, 3)).astype(np.float32)
    rest, test = hold_out(
        Split.whole(Source.of(table), helpers.numbered(3), table[:, 0].astype(int), "x"),
        0.1,
        0,
        "testing",
    )
    assert len(set(rest.identities)) == len(set(test.identities)) == 8


def test_a_rare_class_keeps_an_example_to_train_on():
    for seed in range(30):
        split = Split.whole(
            Source.of(IMAGES[:50]), helpers.numbered(3), (np.arange(50) == 0) * 1, "x"
        )
        assert hold_out(split, 0.5, seed, "testing")[0].labels.any()


def test_keeping_some_labels(arrays):
    data = helpers.dataset(arrays, labelled=50, validation=10)
    assert (len(data.train), data.train.labelled.sum()) == (593, 40)
    assert np.bincount(data.validation.labels).tolist() == [1] * 10
    with pytest.raises(KdjaxError, match="make it 10 or more"):
        helpers.dataset(arrays, labelled=5)


def test_copies_across_given_splits_are_left_out_of_training(arrays):
    leaky = arrays | {"x_test": np.r_[arrays["x_train"][:7], arrays["x_test"][7:]]}
    data = helpers.dataset(leaky)
    assert (data.train.rows.tolist(), len(data.test)) == (list(range(7, 603)), 301)
    assert describe(data)["not used"] == "7 copies of held-out examples"
    assert helpers.dataset(leaky, labelled=596).train.labelled.sum() == 596
    with pytest.raises(KdjaxError, match=r"every example of x_train is held out too \(x_test\)"):
        helpers.dataset(arrays | {"x_test": arrays["x_train"], "y_test": arrays["y_train"]})


SAMPLES = st.lists(st.integers(0, 199), min_size=1, max_size=30)


@hypothesis.settings(max_examples=30)
@hypothesis.given(SAMPLES, SAMPLES, st.sampled_from([{}, {"labelled": 30}, {"limit": 50}]))
def test_no_example_is_in_two_splits(test_rows, validation_rows, options):
    rows = {"train": np.arange(400) % 200, "test": test_rows, "val": [*validation_rows, 300]}
    arrays = {f"x_{name}": IMAGES[rows[name]] for name in rows}
    arrays |= {f"y_{name}": np.array(rows[name]) % 3 for name in rows}
    data = helpers.dataset(arrays | {"x_unlabelled": IMAGES[100:320]}, **options)
    identities = [set(split.identities) for split in data.splits.values()]
    assert len(set.union(*identities)) == sum(map(len, identities))
    assert len(data.test) == len(test_rows)


@pytest.mark.parametrize(
    "examples",
    [
        np.array([[f"text {index}"] for index in range(100)], object),
        np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32),
        np.random.default_rng(0).integers(3, size=(100, 20)).astype(np.float32),
    ],
    ids=["texts", "measurements", "many categories"],
)
def test_frequent_copies_stay_in_one_split(examples):
    rows = np.arange(1200) % 100
    split = Split.whole(Source.of(examples[rows]), helpers.numbered(2), rows % 2, "x")
    train, test = hold_out(split, 0.1, 0, "testing")
    assert set(train.identities).isdisjoint(test.identities)


def test_a_row_added_to_a_table_with_few_possible_rows_moves_no_others():
    table = np.random.default_rng(0).integers(2, size=(4000, 3)).astype(np.float32)

    def count_test_rows(table):
        split = Split.whole(Source.of(table), helpers.numbered(2), table[:, 0].astype(int), "x")
        return collections.Counter(hold_out(split, 0.1, 0, "testing")[1].identities)

    before, after = count_test_rows(table), count_test_rows(np.r_[table[:1], table])
    assert before <= after
    assert after.total() - before.total() <= 1


def test_a_student_is_not_taught_unlabelled_copies_of_its_test_examples(arrays):
    extra = np.r_[arrays["x_test"][:40], helpers.images(9, arrays["x_test"].shape[1:])]
    data = helpers.dataset(arrays | {"x_unlabelled": extra}, validation=10)
    assert (~data.train.labelled).sum() == 9
    assert describe(data)["not used"] == "40 copies of held-out examples"


@pytest.mark.parametrize("has_validation_split", [False, True])
def test_a_table_with_few_possible_rows_keeps_all_of_its_small_splits(has_validation_split):
    table = np.random.default_rng(0).integers(2, size=(1300, 6)).astype(np.float32)
    rows = {"train": slice(1000), "test": slice(1000, 1250)}
    if has_validation_split:
        rows["val"] = slice(1250, None)
    arrays = {f"x_{name}": table[rows[name]] for name in rows}
    arrays |= {f"y_{name}": table[rows[name], 0].astype(int) for name in rows}
    data = helpers.dataset(arrays, validation=50)
    assert (len(data.validation), len(data.test)) == (50, 250)
    assert len(data.train) == (1000 if has_validation_split else 950)
