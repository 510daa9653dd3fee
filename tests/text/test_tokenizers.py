"""Token ids equal transformers' in training, in a saved model, in ONNX and in the export."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tokenizers
import transformers

import kdjax
from kdjax.formats import hub as repositories
from kdjax.formats import huggingface, model_folder
from kdjax.formats.onnx import to_onnx
from kdjax.formats.tokenizer_files import (
    load_pretrained_tokenizer,
    load_saved_tokenizer,
    save_tokenizer,
)
from tests.text import tiny

TEXTS = [
    "Good chargeback, bàd [SEP] ba",
    "ba " * 12_000 + "be good",
    "good " + "bi " * 200 + "bad",
    "",
]
PAIRS = list(zip(TEXTS, ["be [MASK]", "bo", "ca chargeback", "ce"], strict=True))
ODD_TEXTS = [
    "",
    " Leading and trailing  spaces ",
    "Déjà vu, 東京 🙂 ﬁ ２０２４ e\u0301 \u200b\x00 İß",
    "tabs\tand\r\nnewlines\n\n",
    "[SEP] [MASK] <s> <mask> </s> <|endoftext|><|im_end|> [unused1]",
    "don't 1234567 " + "x" * 150,
    "so very long, " * 300 + "no?",
]
ADDED_TOKEN_ID = len(tiny.VOCABULARY)
SETTINGS = {
    "added_tokens.json": {"added_tokens.json": {"chargeback": ADDED_TOKEN_ID}},
    "added_tokens_decoder": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {ADDED_TOKEN_ID: {"content": "chargeback", "special": False}}
        }
    },
    "special_tokens_map.json": {"special_tokens_map.json": {"sep_token": "unused"}},
    "truncation_side": {"tokenizer_config.json": {"truncation_side": "left"}},
    "split_special_tokens": {"tokenizer_config.json": {"split_special_tokens": True}},
    "do_lower_case": {"tokenizer_config.json": {"do_lower_case": False}},
    "model_max_length": {"tokenizer_config.json": {"model_max_length": 12}},
    "model_input_names": {
        "tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}
    },
}


def save_checkpoint(directory, files):
    model = tiny.saved(directory, vocab_size=ADDED_TOKEN_ID + 1)
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return model


def compute_expected_tokens(reference, rows, max_length):
    columns = [list(column) for column in zip(*rows, strict=True)]
    batch = reference(*columns, truncation=True, max_length=max_length)
    types = batch.get("token_type_ids") or [[0] * len(ids) for ids in batch["input_ids"]]
    return [list(pair) for pair in zip(batch["input_ids"], types, strict=True)]


def compute_tokens(tokenizer, rows):
    return [tokens.tolist() for tokens in tokenizer(np.array(rows, object))]


@pytest.fixture(scope="module")
def default_tokenizer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("default")
    save_checkpoint(directory, {})
    return load_pretrained_tokenizer(repositories.find(str(directory)))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_outside_tokenizer_json_is_kept(setting, default_tokenizer, tmp_path):
    save_checkpoint(tmp_path / "checkpoint", SETTINGS[setting])
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint")
    expected = compute_expected_tokens(reference, PAIRS, min(160, reference.model_max_length))
    predictor = tiny.opened(tmp_path / "checkpoint", PAIRS)
    tokenizer = predictor.model.preprocessing.tokenizer
    assert compute_tokens(tokenizer, PAIRS) == expected != compute_tokens(default_tokenizer, PAIRS)
    assert tokenizer.fingerprint != default_tokenizer.fingerprint

    model_folder.save(predictor, tmp_path / "saved")
    saved = kdjax.load(tmp_path / "saved")
    assert compute_tokens(saved.model.preprocessing.tokenizer, PAIRS) == expected
    assert saved.fingerprint == predictor.fingerprint
    huggingface.write_folder(saved, tmp_path / "export")
    for name in "saved", "export":
        reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert compute_expected_tokens(reloaded, PAIRS, None) == expected


def test_onnx_with_the_saved_tokenizer_json_gives_the_logits_of_transformers(tmp_path):
    settings = {"truncation_side": "left", "model_input_names": ["input_ids", "attention_mask"]}
    model = save_checkpoint(
        tmp_path, SETTINGS["added_tokens.json"] | {"tokenizer_config.json": settings}
    )
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = tiny.their_logits(model, reference, PAIRS, max_length=160)
    predictor = tiny.opened(tmp_path, PAIRS)
    np.testing.assert_allclose(predictor(PAIRS), expected, atol=1e-5)

    model_folder.save(predictor, tmp_path / "saved")
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json"))
    backend.enable_padding()
    encodings = backend.encode_batch(PAIRS)
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    session = onnxruntime.InferenceSession(to_onnx(predictor).SerializeToString())
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)


def test_vocab_json_and_merges_txt_are_loaded(tmp_path):
    backend = tokenizers.ByteLevelBPETokenizer()
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(tiny.reviews(50)[0], 300, 2, False, special_tokens)
    backend.save_model(str(tmp_path))
    transformers.RobertaConfig(vocab_size=300, max_position_embeddings=66).save_pretrained(tmp_path)
    tokenizer = load_pretrained_tokenizer(repositories.find(str(tmp_path)))
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert compute_tokens(tokenizer, PAIRS) == compute_expected_tokens(reference, PAIRS, 64)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer"}}, "finds none of"),
        ({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "Python code"),
        ({"tokenizer_config.json": {"truncation_side": "up"}}, "Truncation side"),
        ({"tokenizer_config.json": {"model_max_length": -3}}, "model_max_length"),
        ({"added_tokens.json": {"x1": 100, "x2": 101}}, "35 tokens, but .* vocab_size is 34"),
        ({"tokenizer.json": {"model": {"vocab": 3}}}, "cannot load the tokenizer of"),
    ],
)
def test_a_tokenizer_that_cannot_be_reproduced_is_refused(files, message, tmp_path):
    save_checkpoint(tmp_path, files)
    with pytest.raises(kdjax.KdjaxError, match=message):
        load_pretrained_tokenizer(repositories.find(str(tmp_path)))


def test_only_a_subprocess_imports_transformers_and_no_checkpoint_code_runs(tmp_path):
    auto_map = {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}
    save_checkpoint(tmp_path, {"tokenizer_config.json": {"auto_map": auto_map}})
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model_folder.save(tiny.opened(tmp_path, TEXTS), tmp_path / "saved")
    program = f"""
import sys, kdjax
from kdjax.data.text.worker_client import client
from kdjax.formats import hub, tokenizer_files
kdjax.load({str(tmp_path / "saved")!r})(["good"])
assert client._process is None
tokenizer_files.load_pretrained_tokenizer(hub.find({str(tmp_path)!r}))
assert not sys.modules.keys() & {{"transformers", "torch"}}
if sys.platform == "linux":
    assert "libtorch" not in open(f"/proc/{{client._process.pid}}/maps").read()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    [
        "google/bert_uncased_L-2_H-128_A-2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_real_tokenizers_give_the_ids_of_transformers(name, hub, tmp_path):
    repository = repositories.find(f"hf:{name}")
    pretrained = load_pretrained_tokenizer(repository)
    save_tokenizer(pretrained, tmp_path)
    saved = load_saved_tokenizer(tmp_path, *repository.architecture, pretrained.size)
    reference = transformers.AutoTokenizer.from_pretrained(name)
    for tokenizer in pretrained, saved:
        if tokenizer.is_causal:
            ids = [tokenizer.framed(encoding.ids) for encoding in tokenizer.encode(ODD_TEXTS)]
            assert ids == reference(ODD_TEXTS)["input_ids"]
            continue
        for rows in list(zip(ODD_TEXTS)), list(zip(ODD_TEXTS, ODD_TEXTS[::-1], strict=True)):
            expected = compute_expected_tokens(reference, rows, 512)
            actual = compute_tokens(tokenizer, rows)
            assert [ids for ids, _ in actual] == [ids for ids, _ in expected]
            assert "distilbert" in name or actual == expected  # it has no token types


def test_the_bert_models_share_one_tokenizer(hub):
    names = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "google/bert_uncased_L-2_H-128_A-2",
    )
    names += ("sentence-transformers/all-MiniLM-L6-v2",)
    loaded = [load_pretrained_tokenizer(repositories.find(f"hf:{name}")) for name in names]
    assert len({tokenizer.fingerprint for tokenizer in loaded}) == 1
