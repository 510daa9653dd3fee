task: classification
seed: 0
workdir: sweep
baseline: true
confirm: false
metric: null
checkpoint_seconds: null
data:
  source: data.npz
  validation: 16.0
  labelled: null
  limit: null
  inputs: []
  label: []
  encoding: utf-8
  seed: 0
  classes: null
  image_size: null
  shape: null
  kind: null
  pixel_range: null
  tokens: false
  sequence_length: null
  memory_gb: 2.0
teacher:
  model: mlp
  options:
    hidden:
    - 8
  weights: null
  weights_key: null
  input_size: null
  mean: null
  std: null
  max_tokens: null
  train:
    epochs: 6
    effort: 1.0
    steps: null
    batch_size: 16
    accumulate: 1
    optimizer: adamw
    learning_rate: 0.02
    schedule: constant
    warmup_epochs: 0.0
    warmup_steps: 0
    milestones: []
    decay: 0.1
    momentum: 0.9
    beta2: 0.999
    nesterov: false
    weight_decay: null
    weight_decay_on: all
    clip_norm: null
    average: 0.0
    precision: float32
    sharding: auto
    rematerialize: auto
    augment:
      shift: 0
      crop: 1.0
      flip: false
      mixup: 0.0
      cutmix: 0.0
      mask: 0.0
      replace: 0.0
      views: null
      student_only: false
    evaluate_every: 1
    keep: last
  finetune: false
  head_on: null
  precision: null
  min_accuracy: null
  classes: null
  top_k: null
  logits: null
  ensemble: []
student:
  model: mlp
  options:
    hidden:
    - 4
    dropout: 0.1
  weights: null
  weights_key: null
  input_size: null
  mean: null
  std: null
  max_tokens: null
  from_teacher: null
loss:
  preset: null
  temperature: 4.0
  hard_weight: 0.5
  soft_weight: rest
  feature_weight: 0.0
  soft: kl
  soft_options: {}
  standardize: false
  class_weights: null
  label_smoothing: 0.0
  features: []
train:
  epochs: 2
  effort: 1.0
  steps: null
  batch_size: 16
  accumulate: 1
  optimizer: adamw
  learning_rate: 0.02
  schedule: constant
  warmup_epochs: 0.0
  warmup_steps: 0
  milestones: []
  decay: 0.1
  momentum: 0.9
  beta2: 0.999
  nesterov: false
  weight_decay: null
  weight_decay_on: all
  clip_norm: null
  average: 0.0
  precision: float32
  sharding: auto
  rematerialize: auto
  augment:
    shift: 0
    crop: 1.0
    flip: false
    mixup: 0.0
    cutmix: 0.0
    mask: 0.0
    replace: 0.0
    views: null
    student_only: false
  evaluate_every: 1
  keep: last
sweep:
  grid:
    loss.temperature:
    - 2
  seeds: []
  prune: null
  choose: true
