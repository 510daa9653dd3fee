# A first distillation that needs no download. Of 4,000 real digits, 200 have labels. A small CNN
# learns from those, and teaches a much faster MLP on all of them.
#   python -m kdjax.train --config quickstart
workdir: runs/quickstart
data:
  source: demo:few_labels
teacher:
  model: resnet8
  train: {steps: 320, batch_size: 32, learning_rate: 1e-2, schedule: cosine, augment: {shift: 2}}
student:
  model: mlp
  options: {hidden: [32]}
loss:
  temperature: 2
  hard_weight: 0.1
  soft_weight: rest
train: {epochs: 30, batch_size: 64, learning_rate: 3e-3, schedule: cosine, augment: {shift: 2, views: 4}}
