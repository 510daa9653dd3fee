"""Small text models that transformers made, and texts whose label one word decides."""

import csv
import json

import numpy as np
import torch
import transformers

from kdjax.config.schema import DataConfig, StudentConfig
from kdjax.data.arrays import from_arrays
from kdjax.data.dataset import Dataset
from kdjax.formats.pretrained import prepare_predictor
from kdjax.tasks.classification import Classification

WORDS = [a + b for a in "bcdfg" for b in "aeiou"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *WORDS, "unused"]
WORDPIECE_SETTINGS = {"tokenizer_class": "BertTokenizer"}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def reviews(count, seed=0, longest=20):
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    texts = [
        " ".join(random.permutation([*random.choice(WORDS, random.integers(longest)), word]))
        for word in np.array(["bad", "good"])[labels]
    ]
    return texts, np.array(["no", "yes"])[labels]


def write_rows(path, headings, *columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([headings, *zip(*columns, strict=True)])
    return path


def saved(folder, name="BertForSequenceClassification", vocabulary=VOCABULARY, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    wide = {"hidden_dim" if name.startswith("DistilBert") else "intermediate_size": 48}
    usual = {"vocab_size": len(vocabulary), "max_position_embeddings": 160, "pad_token_id": 0}
    model = kind(kind.config_class(**SIZES | wide | usual | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh norms and biases would hide mistakes
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    if "Roberta" in name:
        (folder / "tokenizer_config.json").write_text(json.dumps(WORDPIECE_SETTINGS))
    return model


def dataset(texts):
    x, y = np.array(texts, object), np.arange(len(texts)) % 2
    config = DataConfig(source="demo")
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    contents = from_arrays(arrays, config, Classification)
    return Dataset(contents.modality, contents.task, **contents.splits)


def opened(weights, texts, trains=False, **keys):
    return prepare_predictor(StudentConfig(weights=weights, **keys), dataset(texts), 0, trains)


def their_logits(model, tokenizer, texts, **options):
    columns = np.array(texts, object).reshape(len(texts), -1).T.tolist()
    tokens = tokenizer(*columns, padding=True, truncation=True, return_tensors="pt", **options)
    with torch.no_grad():
        return model(**tokens).logits.numpy()
