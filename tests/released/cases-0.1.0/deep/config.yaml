seed: 0
workdir: deep
baseline: true
checkpoint_seconds: 0.0
data:
  source: images
  validation: 0.0
  seed: 0
  classes: null
  image_size: null
  shape: null
  tokens: false
  memory_gb: 2.0
teacher:
  model: mlp
  options:
    hidden:
    - 4
  weights: null
  input_size: null
  mean: null
  std: null
  train:
    epochs: 4
    batch_size: 8
    accumulate: 1
    optimizer: adamw
    learning_rate: 0.02
    schedule: constant
    warmup_epochs: 0.0
    milestones: []
    decay: 0.1
    momentum: 0.9
    nesterov: false
    weight_decay: null
    clip_norm: null
    average: 0.0
    precision: float32
    augment:
      shift: 0
      crop: 1.0
      flip: false
      mixup: 0.0
      cutmix: 0.0
      views: null
    evaluate_every: 1
  finetune: false
  precision: null
  min_accuracy: null
  logits: null
  ensemble: []
student:
  model: tests.own_code:NnxNet
  options:
    width: 2
  weights: null
  input_size: null
  mean: null
  std: null
loss:
  preset: null
  temperature: 4.0
  hard_weight: 0.5
  soft_weight: rest
  feature_weight: 0.0
  soft: kl
  soft_options: {}
  standardize: false
  features: []
train:
  epochs: 2
  batch_size: 8
  accumulate: 1
  optimizer: muon
  learning_rate: 0.02
  schedule: constant
  warmup_epochs: 0.0
  milestones: []
  decay: 0.1
  momentum: 0.9
  nesterov: false
  weight_decay: null
  clip_norm: null
  average: 0.0
  precision: float32
  augment:
    shift: 0
    crop: 1.0
    flip: false
    mixup: 0.0
    cutmix: 0.0
    views: null
  evaluate_every: 1
sweep:
  grid: {}
  seeds: []
  prune: null
