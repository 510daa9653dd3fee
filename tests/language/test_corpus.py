"""From files to packed rows."""

import collections
import gzip
import itertools
import json

import datasets
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import kdjax
from kdjax.config.schema import DataConfig
from kdjax.data.description import describe
from kdjax.data.sources import divide
from kdjax.data.text import corpus
from kdjax.formats.stated import language_tokenizer
from kdjax.runs.given import take_objects
from tests.language import tiny
from tests.language.tiny import BOS, EOS

BA, BE, BI, BO = range(5, 9)
USER, ANSWER = {"role": "user", "content": "ba"}, {"role": "assistant", "content": "be"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.saved(folder := tmp_path_factory.mktemp("model"))
    return folder


def row(model, folder, record):
    ((ids, _, targets),) = tiny.dataset(model, folder, [record], 16).train.sample(1)
    return ids.tolist(), {n: x for n, x in enumerate(targets.tolist()) if x >= 0}


@pytest.mark.parametrize("text", ["ba be", "<s> ba be", "ba be </s>"])
def test_eos_is_a_target_padding_is_not_and_bos_comes_once(text, model, tmp_path):
    ids, targets = row(model, tmp_path, text)
    assert (ids[:3], targets) == ([BOS, BA, BE], {0: BA, 1: BE, 2: EOS})


def test_only_the_completion_is_learned(model, tmp_path):
    assert row(model, tmp_path, {"prompt": "ba be", "completion": " bi"})[1] == {2: BI, 3: EOS}


def test_only_the_assistant_is_learned(model, tmp_path):
    turns = zip(["user", "assistant"] * 2, ["ba", "be", "bi", "bo"], strict=True)
    chat = [{"role": role, "content": content} for role, content in turns]
    ids, targets = row(model, tmp_path, {"messages": chat})
    assert (ids[:2], targets) == ([BOS, 3], {4: BE, 5: EOS, 10: BO, 11: EOS})
    assert row(model, tmp_path, {"prompt": chat[:3], "completion": chat[3:]})[1] == {
        10: BO,
        11: EOS,
    }


@hypothesis.settings(max_examples=15)
@hypothesis.given(st.integers(0, 999), st.integers(8, 40))
def test_packing_keeps_each_pair_of_tokens_once(model, tmp_path_factory, seed, length):
    texts = tiny.texts(20, seed, longest=70)
    split = tiny.dataset(model, tmp_path_factory.mktemp("d"), texts, length).train
    ids, positions, targets = split.sample(10**6).swapaxes(0, 1)
    tokens = [[BOS, *map(tiny.TOKENS.index, text.split()), EOS] for text in texts]
    expected = collections.Counter(pair for x in tokens for pair in itertools.pairwise(x))
    assert (
        collections.Counter(zip(ids[targets >= 0], targets[targets >= 0], strict=True)) == expected
    )
    assert ((np.diff(positions) == 1) | (positions[:, 1:] == 0)).all()
    np.testing.assert_array_equal(split.labels, (targets >= 0).sum(1))


def test_a_plain_text_is_whole_however_it_was_saved(model, tmp_path):
    text, tokenizer, found = "\n".join(tiny.texts(200)), language_tokenizer(str(model)), set()
    for content in text, "\ufeff" + text.replace("\n", "\r\n"):
        (tmp_path / "t.txt").write_bytes(content.encode())
        config = DataConfig(source=str(tmp_path / "t.txt"), sequence_length=16)
        data = corpus.in_rows(divide(corpus.read_corpus(config, tokenizer), config), tokenizer)
        assert data.train.labels.sum() + data.test.labels.sum() == len(text.split())
        found.add(data.fingerprint)
    assert len(found) == 1


def test_a_long_answer_is_cut_and_counted(model, tmp_path, caplog):
    _, targets = row(model, tmp_path, {"prompt": "ba", "completion": " be" * 40})
    assert (list(targets), "1 of 1 documents (train.jsonl) are truncated" in caplog.text) == (
        list(range(1, 16)),
        True,
    )


def read_texts(model, source, given=None):
    config = DataConfig(source=str(source))
    splits = corpus.read_corpus(config, language_tokenizer(str(model)), given).splits
    return {
        name: [document.segments[0].text for document in split.sample(len(split))]
        for name, split in splits.items()
    }


@pytest.mark.parametrize("layout", ["json", "jsonl.gz", "save_to_disk", "DatasetDict"])
def test_documents_are_read_from_every_layout_of_tables(layout, model, tmp_path):
    texts = {"train": ["ba be", "bi"], "eval": ["bo"]}
    dataset = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": values}) for name, values in texts.items()}
    )
    source, given = tmp_path, None
    if layout == "DatasetDict":
        sections, objects = take_objects({"data": dataset})
        source, given = sections["data"]["source"], objects.arrays
    elif layout == "save_to_disk":
        dataset.save_to_disk(tmp_path)
    for name, split in dataset.items():
        if layout == "json":
            (tmp_path / f"{name}.json").write_text(json.dumps(split.to_list(), indent=2))
        elif layout == "jsonl.gz":
            lines = "\n".join(map(json.dumps, split.to_list()))
            (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    assert read_texts(model, source, given) == {"train": ["ba be", "bi"], "validation": ["bo"]}


def test_a_lone_surrogate_is_replaced(model, tmp_path):
    path = tiny.write_records(tmp_path / "t.jsonl", ["ba \ud83d"])
    assert read_texts(model, path) == {"train": ["ba \ufffd"]}


def test_a_source_with_no_training_documents_is_refused(model, tmp_path):
    path = tiny.write_records(tmp_path / "t.jsonl", [{"text": "ba", "split": "test"}])
    config = DataConfig(source=str(path))
    with pytest.raises(kdjax.KdjaxError, match="has no train split"):
        divide(corpus.read_corpus(config, language_tokenizer(str(model))), config)


def create_prompts(short_count, long_count):
    lengths = [2] * short_count + [40] * long_count
    return [
        {"prompt": f"{word} " * length, "completion": "be bi"}
        for word, length in zip(tiny.WORDS, lengths, strict=False)
    ]


def test_prompts_that_leave_no_answer_are_counted_as_dropped(model, tmp_path, caplog):
    data = tiny.dataset(model, tmp_path, create_prompts(6, 4), 16)
    assert describe(data)["train"] == "6 documents with 18 target tokens, from train.jsonl"
    assert caplog.messages[0] == (
        "4 of 10 documents (train.jsonl) have no answer within data.sequence_length=16 tokens, "
        "and are dropped."
    )
    assert "truncated" not in caplog.text


def test_dropping_most_documents_is_an_error(model, tmp_path):
    with pytest.raises(kdjax.KdjaxError, match=r"6 of 10 documents .* data.sequence_length=16"):
        tiny.dataset(model, tmp_path, create_prompts(4, 6), 16)


def test_copies_of_test_documents_are_not_trained_on_in_any_layout(model, tmp_path):
    sharegpt = [{"from": "human", "value": "ba"}, {"from": "gpt", "value": "be"}]
    copies = [
        {"text": "bi bo\n", "id": 7},
        {"prompt": "bi", "completion": " bo"},
        {"conversations": sharegpt},
        {"prompt": [USER], "completion": [ANSWER]},
        {"instruction": "ba", "input": "", "output": "be"},
    ]
    tiny.write_records(tmp_path / "train.jsonl", [*copies, "ca ce ci"])
    tiny.write_records(tmp_path / "test.jsonl", ["bi bo", {"messages": [USER, ANSWER]}])
    config, tokenizer = DataConfig(source=str(tmp_path)), language_tokenizer(str(model))
    phrases = describe(
        corpus.in_rows(divide(corpus.read_corpus(config, tokenizer), config), tokenizer)
    )
    assert phrases["train"] == "1 documents with 4 target tokens, from train.jsonl"
    assert phrases["test"] == "2 documents with 5 target tokens, from test.jsonl"
    assert phrases["not used"] == "columns id, 5 copies of held-out examples"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "ba"}, "line 1 has question; give it a string `text`"),
        ({"messages": [{"role": "user", "content": "ba"}]}, "an answer from the role"),
        ({"messages": [{"text": "ba"}]}, "give each message a `role`"),
        ({"conversations": [{"from": "bot", "value": "ba"}]}, "from='bot'; write one of"),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, "weight=0.5; write 0 or 1"),
        ({"messages": [USER, ANSWER], "tools": "[{"}, "line 1 has tools=.*; write it as JSON"),
        ({"messages": [USER, ANSWER], "chat_template_kwargs": {"tokenize": 1}}, "own variables"),
        ({"messages": [USER, ANSWER] * 251}, "502 messages, over the limit of 500"),
        ({"prompt": "ba " * 40, "completion": "be"}, "raise data.sequence_length"),
    ],
)
def test_bad_records_are_refused(record, message, model, tmp_path):
    with pytest.raises(kdjax.KdjaxError, match=message):
        row(model, tmp_path, record)


def test_a_chat_template_runs_no_code(tmp_path):
    tiny.saved(tmp_path)
    settings = {"eos_token": "</s>", "chat_template": "{{ messages.__class__.__mro__ }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    chat = [{"role": role, "content": "ba"} for role in ("user", "assistant")]
    with pytest.raises(kdjax.KdjaxError, match="unsafe"):
        row(tmp_path, tmp_path / "d", {"messages": chat})


def test_another_tokenizer_of_the_same_size_is_refused(model, tmp_path):
    tiny.saved(tmp_path / "m", tokens=[*tiny.TOKENS[:5], "be", "ba", *tiny.TOKENS[7:]])
    with pytest.raises(kdjax.KdjaxError, match=r"token 5 is 'be' for .* and 'ba' for"):
        tiny.opened(tmp_path / "m", tiny.dataset(model, tmp_path / "d", ["ba"]))
