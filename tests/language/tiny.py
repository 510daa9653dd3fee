"""Small language models that transformers made, and text with a pattern to learn."""

import json

import numpy as np
import tokenizers
import torch
import transformers

from kdjax.config.schema import DataConfig, StudentConfig
from kdjax.data.dataset import Dataset
from kdjax.data.text import corpus
from kdjax.formats.pretrained import prepare_predictor
from kdjax.formats.stated import language_tokenizer

WORDS = [a + b for a in "bcdfghjkl" for b in "aeiou"]
TOKENS = ["<s>", "</s>", "?", "user", "assistant", *WORDS]
BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} {{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
KINDS = {
    "gpt2": ("GPT2LMHeadModel", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "llama": ("LlamaForCausalLM", {"intermediate_size": 48, "num_key_value_heads": 2}),
    "qwen2": ("Qwen2ForCausalLM", {"intermediate_size": 48, "num_key_value_heads": 2}),
}


def saved(folder, layout="llama", tokens=TOKENS, seed=0, shard="1GB", **settings):
    torch.manual_seed(seed)
    kind = getattr(transformers, KINDS[layout][0])
    usual = {"vocab_size": len(tokens), "max_position_embeddings": 96}
    ends = {"bos_token_id": BOS, "eos_token_id": EOS}
    model = kind(kind.config_class(**SIZES | KINDS[layout][1] | usual | ends | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh norms and biases would hide mistakes
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard)
    words = tokenizers.models.WordLevel({token: n for n, token in enumerate(tokens)}, "?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    marks |= {"unk_token": "?", "chat_template": TEMPLATE}
    if layout == "qwen2":
        # transformers rebuilds this tokenizer as a BPE, which finds only added tokens whole.
        marks["extra_special_tokens"] = tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(marks))
    return model


def texts(count, seed=0, longest=30):
    """Each word is one of the two that follow the one before."""
    random = np.random.default_rng(seed)
    steps = (random.integers(1, 3, random.integers(2, longest)) for _ in range(count))
    return [" ".join(np.take(WORDS, random.integers(45) + x.cumsum(), mode="wrap")) for x in steps]


def write_records(path, records):
    path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"text": x} if isinstance(x, str) else x) for x in records)
    path.write_text("\n".join(lines))
    return path


def dataset(weights, folder, records, length=32):
    """Both splits have all the records."""
    source = write_records(folder / "train.jsonl", records)
    config = DataConfig(source=str(source), sequence_length=length)
    tokenizer = language_tokenizer(str(weights))
    contents = corpus.read_corpus(config, tokenizer)
    split = contents.splits["train"]
    data = Dataset(contents.modality, contents.task, split, split, None, contents.passed_over)
    return corpus.in_rows(data, tokenizer)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def opened(weights, data, **keys):
    return prepare_predictor(StudentConfig(weights=str(weights), **keys), data, 0, True)


def job(folder, **sections):
    """A run of a few seconds, whose teacher is trained first."""
    saved(folder / "teacher")
    train = {"epochs": 2, "batch_size": 8, "learning_rate": 0.01}
    return {
        "task": "language_model",
        "workdir": str(folder / "run"),
        "confirm": False,
        "data": {
            "source": str(write_records(folder / "t.jsonl", texts(300))),
            "sequence_length": 32,
        },
        "teacher": {
            "weights": str(folder / "teacher"),
            "finetune": True,
            "train": train | {"epochs": 6},
        },
        "student": {"from_teacher": {"layers": 1}},
        "train": train,
    } | sections
