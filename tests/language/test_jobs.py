"""Whole runs of a language model."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

import kdjax
from kdjax import export, sweep, train
from kdjax.runs import teacher_setup
from kdjax.runs.evaluation import evaluate
from kdjax.teachers import language
from tests import helpers
from tests.language import tiny

HELD_OUT = tiny.texts(30, seed=1)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config = tiny.job(folder := tmp_path_factory.mktemp("language"))
    tiny.write_records(folder / "data/train.jsonl", tiny.texts(300))
    tiny.write_records(folder / "data/test.jsonl", HELD_OUT)
    config["data"]["source"] = str(folder / "data")
    return config, kdjax.distill(config)


def taught(finished, tmp_path, **teacher):
    config, summary = finished
    section = {"weights": str(summary.workdir / "teacher")} | teacher
    return config | {"workdir": str(tmp_path / "run"), "baseline": False, "teacher": section}


def test_its_figures_are_those_of_transformers_and_it_generates(finished, tmp_path):
    (config, summary), logits = finished, {}
    for role in "teacher", "student":
        given = [summary.workdir / role, "--format", "huggingface", "--output", tmp_path / role]
        assert export.main(list(map(str, given))) == 0
        writer = transformers.pipeline("text-generation", str(tmp_path / role), device="cpu")
        ids = [writer.tokenizer(f"{text} </s>", return_tensors="pt").input_ids for text in HELD_OUT]
        with torch.no_grad():
            logits[role] = torch.cat([writer.model(x).logits[0, :-1] for x in ids]).log_softmax(1)
    ours, theirs = logits["student"], logits["teacher"]
    expected = {
        "test_perplexity": F.nll_loss(ours, torch.cat([x[0, 1:] for x in ids])).exp(),
        "test_kl": F.kl_div(ours, theirs, reduction="batchmean", log_target=True),
        "test_agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean(),
    }
    for key, value in expected.items():
        assert summary["student"][key] == pytest.approx(value.item(), rel=1e-3)
    assert summary["student"]["test_kl"] < summary["baseline"]["test_kl"]
    written = writer("ba", max_new_tokens=1, do_sample=False)[0]["generated_text"]
    assert written.replace(" ", "") in ("babe", "babi")

    again = evaluate(summary.workdir / "student", config["data"]["source"], None)
    assert again["test_perplexity"] == pytest.approx(summary["student"]["test_perplexity"])
    with pytest.raises(kdjax.KdjaxError, match="trained on all"):
        evaluate(summary.workdir / "student", config["data"]["source"] + "/train.jsonl", None)


def test_top_k_is_stored_once_and_belongs_to_its_rows(finished, tmp_path, monkeypatch):
    """A student that is its teacher, and does not move, has nothing to learn."""
    config, passes = taught(finished, tmp_path, top_k=4), []
    config |= {"student": {"weights": config["teacher"]["weights"]}}
    config |= {"train": config["train"] | {"learning_rate": 0}}
    forward = language.inference.forward
    monkeypatch.setattr(
        language.inference, "forward", lambda *a: passes.append(a[-1]) or forward(*a)
    )
    monkeypatch.setattr(teacher_setup, "LARGEST_COPY", 1000)
    file = str(helpers.saved(config, tmp_path / "c.yaml"))
    assert (
        sweep.main(["--config", file, "--grid=loss.temperature=1,2", f"workdir={tmp_path}/run"])
        == 0
    )
    assert passes.count(language._Top(4)) == 1
    for member in "1-seed0", "2-seed0":
        losses = [row["soft_loss"] for row in helpers.rows(tmp_path / "run/members" / member)]
        np.testing.assert_allclose(losses, [0, 0], atol=1e-5)
    assert not (tmp_path / "run/teacher").exists()
    assert helpers.summary(tmp_path / "run")["teacher"]["size_bytes"] > 1000


def test_layers_can_be_matched_in_half_precision(finished, tmp_path):
    config = taught(finished, tmp_path) | {"student": {"model": "decoder"}}
    changes = ["student.options={width: 16, depth: 1, hidden: 32}", "train.precision=bfloat16"]
    kdjax.distill(config, [*changes, "loss.features=[{loss: cosine, weight: 1}]"])
    first, last = helpers.rows(tmp_path / "run")
    assert last["feature_loss"] < 0.8 * first["feature_loss"]
    assert last["temperature"] == 1


def test_a_dry_run_needs_only_the_two_configs(tmp_path, capsys, monkeypatch):
    sizes = {"8b": (4096, 32, 14336, False), "1b": (2048, 16, 8192, True)}
    for name, (width, depth, hidden, tied) in sizes.items():
        (tmp_path / name).mkdir()
        config = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192}
        config |= {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": hidden}
        config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": tied}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    changes = [f"teacher={{weights: {tmp_path}/8b}}", f"student={{weights: {tmp_path}/1b}}"]
    changes += ["train.batch_size=64", "train.precision=bfloat16", "--dry-run", "--devices=64"]
    monkeypatch.setenv("COLUMNS", "200")
    assert train.main(["--config", "language_model", *changes]) == 0
    printed = capsys.readouterr().out
    assert "8,030,261,248 parameters" in printed
    # Three floats for each of the student's parameters, and two bytes for each of the teacher's.
    assert re.search(r"1,235,814,400 +1 +replicated +14.8 GB .* 16.1 GB", printed)
    assert re.search(r"fsdp +231.7 MB .* 250.9 MB", printed)

    assert train.main(["--config", "language_model", changes[0], "--dry-run"]) == 0
    assert "1,486,901,248" in capsys.readouterr().out  # two layers, the embeddings and the head
