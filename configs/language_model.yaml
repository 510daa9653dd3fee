# For a language model on plain text, prompts or conversations. docs/language.md walks through it.
#   python -m kdjax.train --config language_model data.source=FILE.txt
task: language_model
workdir: runs/language_model
data:
  source: text.txt
  sequence_length: 256
teacher:
  weights: hf:distilbert/distilgpt2
  finetune: true   # first, on the same text; false for a teacher that knows it well already
  train: {epochs: 1, batch_size: 8, learning_rate: 2e-4, schedule: linear, warmup_epochs: 0.05, clip_norm: 1}
student:
  from_teacher: {layers: 2}
loss:
  temperature: 1
  hard_weight: 0.3
  soft_weight: rest
train:
  epochs: 1
  batch_size: 8
  learning_rate: 5e-4
  schedule: linear
  warmup_epochs: 0.05
  clip_norm: 1
