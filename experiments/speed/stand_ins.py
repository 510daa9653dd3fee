"""Random models and texts of the real ones' sizes, for a machine that has neither."""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import transformers

from experiments.speed import language, text

MARKS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*MARKS, *(f"w{number}" for number in range(50_257 - len(MARKS)))]
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


def write(folder):
    for name, depth in (language.TEACHER, 12), (language.STUDENT, 6):
        config = transformers.GPT2Config(n_layer=depth)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / name)
        ids = {word: number for number, word in enumerate(WORDS)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / name / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}  # or it is rebuilt as a BPE
        (folder / name / "tokenizer_config.json").write_text(json.dumps(settings))
    config = transformers.BertConfig(**MINILM)
    transformers.BertForSequenceClassification(config).save_pretrained(folder / text.MINILM)
    (folder / text.MINILM / "vocab.txt").write_text("\n".join(WORDS[: config.vocab_size]))

    random = np.random.default_rng(0)

    def line(words, kinds):
        return " ".join(f"w{number}" for number in random.integers(kinds, size=words))

    sizes = random.geometric(1 / 11, 20_000).clip(max=60)  # as SST-2's are, in tokens
    files = {
        "sst2/train.tsv": ["label\ttext", *(f"{n % 2}\t{line(n, 12_000)}" for n in sizes)],
        "wikitext2/train.txt": [line(100, 100) for _ in range(2000)],
    }
    for name, lines in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\n".join(lines))
    return {}


if __name__ == "__main__":
    print(json.dumps(write(Path(json.loads(sys.argv[1])["folder"]))))
