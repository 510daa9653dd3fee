"""The decoders compute, train and export as transformers' own do."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from torch.nn import functional as F

import kdjax
from kdjax.config.loss import LossConfig
from kdjax.config.schema import StudentConfig
from kdjax.config.training import TrainConfig
from kdjax.formats import model_folder
from kdjax.formats.huggingface import write_folder
from kdjax.formats.pretrained import prepare_predictor
from kdjax.losses.linear import HiddenLogits
from kdjax.training import Batch, Recipe, Settings, Targets
from tests.language import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CASES = {
    "gpt2": {},
    "llama": {"rope_parameters": LLAMA3, "head_dim": 12, "vocab_size": 56, "shard": "20KB"},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 300.0}},
}
IDS = np.random.default_rng(0).integers(50, size=(2, 64))


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def reloaded(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, facts = load(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(facts.values())
    return model


@pytest.mark.parametrize("layout", CASES)
def test_logits_and_exports_match_transformers(layout, tmp_path):
    theirs = tiny.saved(tmp_path / "m", layout, **CASES[layout])
    assert (tmp_path / "m/model.safetensors.index.json").exists() == (layout == "llama")
    data = tiny.dataset(tmp_path / "m", tmp_path / "d", tiny.texts(9))
    ours, expected = tiny.opened(tmp_path / "m", data), their_logits(theirs, IDS)[..., :50]
    np.testing.assert_allclose(ours(IDS), expected, atol=1e-4)

    cut = {"weights": str(tmp_path / "m"), "layers": 1, "hidden": 20}
    cut |= {"heads": 2} if layout != "gpt2" else {}
    student = StudentConfig(from_teacher=cut)
    smaller = prepare_predictor(student, data, 0, True)
    for name, predictor in ("whole", ours), ("cut", smaller):
        write_folder(predictor, tmp_path / name)
        found = their_logits(exported := reloaded(tmp_path / name), IDS)[..., :50]
        np.testing.assert_allclose(found, predictor(IDS), atol=1e-4)
    is_tied = exported.lm_head.weight is exported.get_input_embeddings().weight
    assert is_tied == (layout != "llama") == ("head.weight" not in ours.variables.params)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_weights_match_transformers(name, hub, shared, tmp_path):
    chat = [
        {"role": "user", "content": "Why é?"},
        {"role": "assistant", "content": "For a reason."},
    ]
    record = (
        {"text": "Of the lobster ,\n  little is known."} if "gpt2" in name else {"messages": chat}
    )
    data = tiny.dataset(f"hf:{name}", tmp_path, [record], 64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if "text" in record:
        expected = [*tokenizer(record["text"]).input_ids, tokenizer.eos_token_id]
    else:
        expected = tokenizer.apply_chat_template(chat, return_dict=False)
    ((ids, _, targets),) = data.test.sample(1)
    assert ids[: len(expected) - 1].tolist() == expected[:-1]
    learned = tokenizer.decode(targets[targets >= 0])
    assert "text" in record or learned == "For a reason.<|im_end|>\n"
    prose = (shared / "wikitext2/test.txt").read_text(encoding="utf-8")[:3000]
    ids = np.array([tokenizer(prose).input_ids[:160]])
    found = tiny.opened(f"hf:{name}", data)(ids)
    np.testing.assert_allclose(found, their_logits(reloaded(name), ids), atol=1e-3)


def their_divergence(name, student, teacher, k):
    if k:
        ids = teacher.topk(k).indices
        rest = (x.scatter(1, ids, -torch.inf).logsumexp(1, True) for x in (student, teacher))
        student, teacher = (
            torch.cat([x.gather(1, ids), more], 1)
            for x, more in zip((student, teacher), rest, strict=True)
        )
    q, p = (F.log_softmax(x / 2, 1) for x in (student, teacher))

    def kl(a, b):
        return 4 * F.kl_div(b, a, reduction="batchmean", log_target=True)

    middle = ((p.exp() + q.exp()) / 2).log()
    return {"kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": (kl(p, middle) + kl(q, middle)) / 2}[
        name
    ]


@pytest.mark.parametrize(
    ("layout", "soft", "k", "more"),
    [
        ("gpt2", "kl", 0, {"accumulate": 2}),
        ("llama", "reverse_kl", 0, {"rematerialize": True}),
        ("qwen2", "jsd", 5, {}),
    ],
)
def test_twenty_steps_match_pytorch(layout, soft, k, more, tmp_path):
    """Ours are on packed rows. PyTorch's are on each text alone, with heads of 56 and 64."""
    student = tiny.saved(tmp_path / "s", layout, vocab_size=56)
    teacher = tiny.saved(tmp_path / "t", "llama", seed=1, vocab_size=64)
    pairs = [{"prompt": x[:5], "completion": x[5:]} for x in tiny.texts(40, longest=14)]
    data = tiny.dataset(tmp_path / "t", tmp_path / "d", pairs)
    ours, taught = (tiny.opened(tmp_path / name, data) for name in "st")
    train = TrainConfig(batch_size=4, clip_norm=1, **more)
    recipe = Recipe.of(ours.model, train, LossConfig(soft=soft))
    optimizer = torch.optim.AdamW(student.parameters(), 3e-3, weight_decay=0)

    @jax.jit
    def step(state, rows, counts):
        logits = taught.model.apply(taught.variables, rows)[0].logits
        given = kdjax.top_logits(logits.dense(), k) if k else HiddenLogits(logits.states, None)
        numbers = Settings(3e-3, 2.0, 0.3, 0.7)
        head = None if k else logits.head
        return recipe.step(
            state, Batch(rows, counts, counts > 0, Targets(given, {}), None, numbers, head)
        )

    state = recipe.init(ours.variables, 0)
    for number in range(20):
        chosen = (number + np.arange(4)) % len(data.train)
        state, metrics = step(state, rows := data.train.read(chosen), data.train.labels[chosen])
        ids, positions, targets = rows.swapaxes(0, 1).reshape(3, -1)
        starts = np.flatnonzero(positions == 0)[1:]
        alone = [
            torch.nn.utils.rnn.pad_sequence(
                [*map(torch.tensor, np.split(x, starts))], True, pad
            ).long()
            for x, pad in ((ids, 0), (targets, -1))
        ]
        counted = alone[1] >= 0
        logits, theirs = (model(alone[0]).logits[counted][:, :50] for model in (student, teacher))
        loss = 0.3 * F.cross_entropy(logits, alone[1][counted])
        loss += 0.7 * their_divergence(soft, logits, theirs.detach(), k)
        np.testing.assert_allclose(metrics["loss"], loss.item(), rtol=1e-4)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()


@pytest.mark.parametrize("stop_file", ["config.json", "generation_config.json"])
def test_an_export_stops_as_its_teacher_does_and_drafts_for_it(stop_file, tmp_path):
    """Every real logit is negative, as GPT-2's are, so a padding row of zeros would be chosen."""
    teacher = tiny.saved(tmp_path / "m", "gpt2", vocab_size=64)
    with torch.no_grad():
        teacher.transformer.wte.weight[:, 0] = 4
        teacher.transformer.wte.weight[50:, 0] = 8
        teacher.transformer.ln_f.weight[0] = 0
        teacher.transformer.ln_f.bias[0] = -4
    teacher.to(torch.bfloat16).save_pretrained(tmp_path / "m")
    tiny.update_json(tmp_path / "m" / stop_file, eos_token_id=[tiny.EOS, 4])
    if stop_file == "config.json":
        (tmp_path / "m/generation_config.json").unlink()
    else:
        tiny.update_json(tmp_path / "m" / stop_file, repetition_penalty=1.25)
    data = tiny.dataset(tmp_path / "m", tmp_path / "d", tiny.texts(3))
    model_folder.save(tiny.opened(tmp_path / "m", data), tmp_path / "saved")
    write_folder(kdjax.load(tmp_path / "saved"), tmp_path / "export")

    load = transformers.AutoModelForCausalLM.from_pretrained
    teacher, exported = load(tmp_path / "m"), load(tmp_path / "export")
    assert exported.generation_config.eos_token_id == [tiny.EOS, 4]
    assert (
        exported.generation_config.repetition_penalty
        == teacher.generation_config.repetition_penalty
    )
    assert exported.dtype == torch.bfloat16
    assert (exported.config.vocab_size, exported.config.n_ctx) == (64, 96)
    prompt, options = torch.tensor([[5, 6]]), {"max_new_tokens": 6, "do_sample": False}
    expected = teacher.generate(prompt, **options).tolist()
    assert exported.generate(prompt, **options).tolist() == expected
    assert teacher.generate(prompt, assistant_model=exported, **options).shape[1] > 2


def test_an_export_that_would_overflow_float16_is_float32(tmp_path):
    tiny.saved(tmp_path / "m").half().save_pretrained(tmp_path / "m")
    student = tiny.opened(tmp_path / "m", tiny.dataset(tmp_path / "m", tmp_path / "d", ["ba"]))
    student.variables.params["norm.weight"] = np.full(32, 1e5, np.float32)
    write_folder(student, tmp_path / "export")
    tensors = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")
    assert tensors["model.norm.weight"].tolist() == [1e5] * 32


def test_either_name_of_a_tied_pair_loads(tmp_path):
    theirs = tiny.saved(tmp_path / "m", "qwen2", tie_word_embeddings=True)
    tensors = safetensors.numpy.load_file(file := tmp_path / "m/model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(tensors, file)
    ours = tiny.opened(tmp_path / "m", tiny.dataset(tmp_path / "m", tmp_path / "d", tiny.texts(3)))
    model_folder.save(ours, tmp_path / "own")
    expected = their_logits(theirs, np.array([[tiny.BOS, 5, 6]]))[:, -1]
    np.testing.assert_allclose(kdjax.load(tmp_path / "own")(["ba be"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"hidden_act": "gelu"},
        {"use_sliding_window": True},
    ],
)
def test_what_would_be_computed_otherwise_is_refused(setting, tmp_path):
    tiny.saved(tmp_path, "qwen2")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | setting))
    with pytest.raises(kdjax.KdjaxError, match="no language model that is built in"):
        tiny.dataset(tmp_path, tmp_path / "d", ["ba"])
