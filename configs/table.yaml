# For a table of numbers and categories. docs/tables.md walks through it.
#   python -m kdjax.train --config table data.source=FILE.csv data.label=COLUMN
workdir: runs/table
data:
  source: table.csv
  kind: table
teacher:
  model: mlp
  options: {hidden: [512, 512], dropout: 0.2}
  train: {epochs: auto, batch_size: 64, learning_rate: 2e-3, weight_decay: 0.1, schedule: cosine, warmup_steps: 20, augment: {replace: 0.1}}
student:
  model: mlp
  options: {hidden: [32]}
loss:
  temperature: 2
  hard_weight: 0.3
  soft_weight: rest
train:
  epochs: auto
  batch_size: 64
  learning_rate: 1e-2
  schedule: cosine
  warmup_epochs: 0.5
  augment: {replace: 0.1}
