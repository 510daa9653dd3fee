# The best recipe found for the reference student, 784-20-20-10. Its teacher adds nothing: see docs/results.md.
#   python -m kdjax.train --config mnist_best [data.source=mnist.npz]
workdir: runs/mnist_best
data:
  source: tfds:mnist
teacher:
  model: mlp
  options: {hidden: [256, 256]}
  train: {epochs: 15, batch_size: 256, learning_rate: 4e-3, weight_decay: 0.05, schedule: cosine, warmup_epochs: 1, augment: {crop: 0.75}}
student:
  model: mlp
  options: {hidden: [20, 20]}
loss:
  temperature: 1
  hard_weight: 0.3
  soft_weight: rest
train:
  epochs: 300
  batch_size: 500
  optimizer: muon
  momentum: 0.95
  learning_rate: 5e-3
  weight_decay: 0.08
  schedule: cosine
  warmup_epochs: 1
  average: 0.99
  augment: {crop: 0.85}
  evaluate_every: 20
