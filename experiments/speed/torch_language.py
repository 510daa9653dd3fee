"""transformers' time for a step: fused attention and optimizer, no dropout, and a ready batch."""

import json
import statistics
import sys
import time

STARTED = time.perf_counter()

import torch  # noqa: E402
import transformers  # noqa: E402

from experiments.speed.torch_step import DEVICE, objective  # noqa: E402


def measure(style, teacher, student, batch, length, precision):
    load, dtype = transformers.AutoModelForCausalLM.from_pretrained, getattr(torch, precision)
    teacher = load(teacher, dtype=dtype).to(DEVICE).eval().requires_grad_(False)
    student = load(student).to(DEVICE).eval()
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, fused=True)
    ids, targets = torch.randint(50_000, (2, batch, length), device=DEVICE)
    loading = time.perf_counter() - STARTED

    def loss(ids, targets):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            logits = [x(ids, use_cache=False).logits.flatten(0, 1) for x in (student, teacher)]
        return objective(*(x.float() for x in logits), targets.flatten(), 0.3, 1)

    loss = torch.compile(loss) if style == "compiled" else loss

    def run(steps):
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            (total := loss(ids, targets)).backward()
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
            optimizer.step()
        total.item()
        return (time.perf_counter() - started) / steps

    first, seconds = run(1), statistics.median(run(10 if DEVICE == "cuda" else 1) for _ in range(3))
    facts = {"seconds": seconds, "loading": loading}
    facts["device_gb"] = DEVICE == "cuda" and torch.cuda.max_memory_allocated() / 2**30
    return facts | ({"compiling": first - seconds} if style == "compiled" else {})


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
