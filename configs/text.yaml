# For a table of texts, of which few or many have labels. docs/text.md walks through it.
#   python -m kdjax.train --config text data.source=FILE.csv
workdir: runs/text
data:
  source: texts.csv
  kind: text
teacher:
  weights: hf:sentence-transformers/all-MiniLM-L6-v2   # fine-tuned first, unless it has a head
  train: {epochs: auto, batch_size: 32, learning_rate: 1e-4, schedule: linear, warmup_steps: 50, clip_norm: 1, evaluate_every: 40}
student:
  weights: hf:google/bert_uncased_L-2_H-128_A-2
loss:
  temperature: 2
  hard_weight: 0.1
  soft_weight: rest
train:
  epochs: auto
  batch_size: 32
  learning_rate: 4e-4
  schedule: linear
  warmup_epochs: 0.3
  augment: {mask: 0.1, replace: 0.2, views: 2}
