"""Text encoders beside transformers."""

import functools

import jax
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.nn import functional as F

import kdjax
from kdjax.config.schema import DataConfig
from kdjax.data.sources import open_split
from kdjax.formats import huggingface
from kdjax.formats.onnx import to_onnx
from kdjax.training import Batch, Settings, Targets
from tests import helpers
from tests.text import tiny

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "A Fine Film!",
    "",
    "Déjà vu, 東京 [SEP] 🙂",
    "null",
    "so very long, " * 200 + "no?",
    "x y" * 70,
]
PAIRS = list(
    zip(TEXTS[::-1], ["why?", "and so " * 400 + "on", "No.", "It is", "b", "c"], strict=True)
)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        (SST2, TEXTS),
        (SST2, PAIRS),
        ("google/bert_uncased_L-2_H-128_A-2", PAIRS),
        ("sentence-transformers/all-MiniLM-L6-v2", TEXTS),
        ("FacebookAI/roberta-base", PAIRS),
        ("FacebookAI/xlm-roberta-base", TEXTS),
    ],
)
def test_real_weights_in_and_out(name, texts, hub, tmp_path):
    ours = tiny.opened(f"hf:{name}", texts, trains=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    huggingface.write_folder(ours, tmp_path / "out")
    exported = transformers.pipeline("text-classification", str(tmp_path / "out"), device="cpu")
    if name != SST2:  # its head is new
        state = exported.model.state_dict()
        theirs.load_state_dict({k: x for k, x in state.items() if "classifier" in k}, strict=False)
    logits = ours(texts)
    expected = tiny.their_logits(theirs, tokenizer, texts, max_length=512)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    again = tiny.their_logits(exported.model, exported.tokenizer, texts)
    np.testing.assert_allclose(logits, again, atol=1e-4)


def test_the_sst2_teacher_scores_as_published(shared, hub):
    teacher = tiny.opened(f"hf:{SST2}", TEXTS)
    model, config = teacher.model, DataConfig(source=shared / "sst2")
    dev = open_split(config, model.preprocessing.inputs, model.task)
    assert ((teacher.logits(dev.sample(872)).argmax(1) == dev.labels).sum(), len(dev)) == (794, 872)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Bert", {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3}),
        ("DistilBert", {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}),
        ("Roberta", {}),
        ("XLMRoberta", {"hidden_act": "relu"}),
    ],
)
def test_fifty_steps_match_loss_by_loss(name, settings, tmp_path):
    settings |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    theirs = tiny.saved(tmp_path, f"{name}ForSequenceClassification", **settings).train()
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    texts, _ = tiny.reviews(400)
    ours = tiny.opened(tmp_path, texts)
    recipe, state = helpers.recipe_and_state(ours, optimizer="adamw")
    step, optimizer = jax.jit(recipe.step), torch.optim.AdamW(theirs.parameters(), 1e-3)
    teacher, labels = np.random.default_rng(0).normal(size=(8, 2)).astype("f"), np.arange(8) % 2
    for part in np.array(texts, object).reshape(50, 1, 8, 1):
        inputs = jax.tree.map(lambda x: x[0], ours.model.preprocessing.encode(part))
        numbers = Settings(1e-3, temperature=1.0, weight_decay=0.01)
        state, metrics = step(
            state, Batch(inputs, labels, labels >= 0, Targets(teacher, {}), None, numbers)
        )
        tokens = tokenizer(list(part.flat), padding=True, return_tensors="pt")
        logits = theirs(tokens["input_ids"], tokens["attention_mask"]).logits
        soft = F.kl_div(
            logits.log_softmax(1), torch.tensor(teacher).softmax(1), reduction="batchmean"
        )
        (loss := (F.cross_entropy(logits, torch.tensor(labels)) + soft) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert float(metrics["loss"]) == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize("texts", [TEXTS, PAIRS])
def test_onnx_takes_what_transformers_tokenizer_gives(texts, tmp_path):
    tiny.saved(tmp_path)
    ours = tiny.opened(tmp_path, texts)
    session = onnxruntime.InferenceSession(to_onnx(ours).SerializeToString())
    tokenize = functools.partial(transformers.BertTokenizer.from_pretrained(tmp_path), padding=True)
    columns = np.array(texts, object).reshape(6, -1).T.tolist()
    tokens = tokenize(*columns, truncation=True, max_length=160, return_tensors="np")
    (logits,) = session.run(None, {one.name: tokens[one.name] for one in session.get_inputs()})
    np.testing.assert_allclose(logits, ours(texts), atol=1e-5)


@pytest.mark.parametrize("heads", [4, 2])
def test_the_attention_loss(heads):
    random = np.random.default_rng(0)
    student, teacher = random.normal(size=(2, 5, 3, heads, 4)), random.normal(size=(2, 5, 3, 4, 6))
    ours, theirs = (
        torch.tensor(x).reshape(2, 5, 3, 4, -1).permute(2, 0, 3, 1, 4) for x in (student, teacher)
    )

    def attention(x, first, second):
        return (x[first] @ x[second].mT / x.shape[-1] ** 0.5).log_softmax(-1).flatten(0, 2)

    pairs = [(0, 1)] if heads == 4 else [(0, 0), (1, 1), (2, 2)]
    kl = functools.partial(F.kl_div, reduction="batchmean", log_target=True)
    expected = sum(kl(attention(ours, *pair), attention(theirs, *pair)) for pair in pairs).item()
    assert kdjax.minilm_loss(student, teacher) == pytest.approx(expected, rel=1e-5)
    packed = (x.reshape(1, 10, *x.shape[2:]) for x in (student, teacher))
    segments = np.arange(10)[None] // 5
    assert kdjax.minilm_loss(*packed, segments=segments) == pytest.approx(expected, rel=1e-5)
