# The best-known MNIST recipe, as published. docs/results.md has what it reaches.
#   python -m kdjax.train --config mnist [data.source=mnist.npz]
seed: 0
workdir: runs/mnist
baseline: true
data:
  source: tfds:mnist
teacher:
  model: mlp
  options: {hidden: [1200, 1200], dropout: 0.2}
  weights: null
  train: {epochs: 8, batch_size: 128, optimizer: adamw, learning_rate: 2e-3, schedule: cosine, augment: {shift: 2}}
student:
  model: mlp
  options: {hidden: [20, 20]}
loss:
  temperature: 7
  hard_weight: 0.3
  soft_weight: rest
  feature_weight: 0
  soft: kl
  features: []
train: {epochs: 50, batch_size: 12, optimizer: adam, learning_rate: 1e-4, precision: float32}
