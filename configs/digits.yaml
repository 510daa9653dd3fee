# Two MLPs on 4,000 real digits, all with labels. It needs no download, and takes seconds.
#   python -m kdjax.train --config digits
workdir: runs/digits
data:
  source: demo
teacher:
  model: mlp
  options: {hidden: [512, 512], dropout: 0.1}
  train: {epochs: 40, batch_size: 128, optimizer: adamw, learning_rate: 3e-3, schedule: cosine, augment: {shift: 2}}
student:
  model: mlp
  options: {hidden: [32]}
loss:
  temperature: 4
  hard_weight: 0.1
  soft_weight: rest
train: {epochs: 100, batch_size: 64, optimizer: adamw, learning_rate: 3e-3, schedule: cosine}
