"""transformers' side of the text rows."""

import json
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

from experiments.speed.text import BATCH, EPOCHS, TEACHER, TINY, sample
from experiments.speed.torch_step import DEVICE, objective

TRAINER_STEPS = 100  # are run, and the rest are counted at their rate


def load(name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model.to(DEVICE), transformers.AutoTokenizer.from_pretrained(name)


def by_length(tokenizer, texts):
    """Batches of texts that are sorted by length, which leaves next to no padding."""
    ids = sorted(tokenizer(texts, truncation=True, max_length=512)["input_ids"], key=len)
    parts = (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))
    return [tokenizer.pad({"input_ids": x}, return_tensors="pt").to(DEVICE) for x in parts]


def step(data, student, joined, steps):
    model, tokenizer = load(student)
    batches = by_length(tokenizer, sample(data, steps * BATCH, joined)[1])
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    cached, labels = torch.randn(BATCH, 2).to(DEVICE), torch.randint(2, (BATCH,)).to(DEVICE)
    for some in batches[-3:], batches:  # the first few warm it up
        started = time.perf_counter()
        for batch in some:
            optimizer.zero_grad()
            (loss := objective(model(**batch).logits, cached, labels)).backward()
            optimizer.step()
        loss.item()
    peak = DEVICE == "cuda" and torch.cuda.max_memory_allocated() / 2**30
    return {"seconds": (time.perf_counter() - started) / steps, "device_gb": peak}


@torch.inference_mode()
def teacher_pass(data, count, joined):
    (model, tokenizer), texts = load(TEACHER), sample(data, count, joined)[1]
    for some in texts[:BATCH], texts:
        started = time.perf_counter()
        torch.cat([model(**batch).logits for batch in by_length(tokenizer, some)]).cpu()
    return {"seconds": (time.perf_counter() - started) / count}


def trainer(data):
    """The usual recipe: random padded batches, and the teacher run at every step."""
    teacher, _ = load(TEACHER)
    student, tokenizer = load(TINY)
    labels, texts = sample(data, None)
    rows = zip(tokenizer(texts, truncation=True)["input_ids"], labels, strict=True)
    times = []

    class Distiller(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            times.append(time.perf_counter())
            truth = inputs.pop("labels")
            with torch.no_grad():
                targets = teacher(**inputs).logits
            return objective(model(**inputs).logits, targets, truth)

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH, max_steps=TRAINER_STEPS, save_strategy="no"
        )
        dataset = [{"input_ids": ids, "label": label} for ids, label in rows]
        Distiller(student, settings, train_dataset=dataset, processing_class=tokenizer).train()
    left = EPOCHS * -(-len(texts) // BATCH) - TRAINER_STEPS
    return {"extra_seconds": left * np.diff(times[5:]).mean()}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    print(json.dumps(globals()[given.pop("what")](**given)))
