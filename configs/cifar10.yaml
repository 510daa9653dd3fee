# CIFAR-10: a PyTorch ResNet-56 teaches a ResNet-20.
#   python -m kdjax.train --config cifar10 teacher.weights=FILE [data.source=FOLDER]
# The mean and std are those of akamaster/pytorch_resnet_cifar10, whose checkpoints load as they are;
# for another depth add, say, teacher.model=resnet20.
workdir: runs/cifar10
data:
  source: tfds:cifar10
teacher:
  model: resnet56
  weights: cifar10-resnet56.th
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
student:
  model: resnet20
loss:
  temperature: 4
  hard_weight: 0.1
  soft_weight: rest
train:
  epochs: 60
  batch_size: 128
  optimizer: adamw
  learning_rate: 1e-2
  weight_decay: 0.05
  schedule: cosine
  warmup_epochs: 0.5
  # The teacher runs 20 times on each image and not 60. `views: null` gives a new view each epoch.
  augment: {shift: 4, flip: true, views: 20}
