# CIFAR-100, resnet56 → resnet20, on the published schedule.
#   python -m kdjax.train --config cifar100_resnet20    plain KD
#   python -m kdjax.sweep --config cifar100_resnet20    each method below, at its published settings
workdir: runs/cifar100_resnet20
data:
  source: tfds:cifar100
teacher:
  model: resnet56
  weights: null              # a released checkpoint loads as it is; null trains one first
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
  train: &schedule
    epochs: 240
    batch_size: 64
    optimizer: sgd
    learning_rate: 0.05
    momentum: 0.9
    weight_decay: 5e-4
    schedule: step
    milestones: [150, 180, 210]
    augment: {shift: 4, flip: true}
student:
  model: resnet20
loss:
  temperature: 4
  hard_weight: 0.1
  soft_weight: 0.9
train: *schedule
sweep:
  choose: false              # as published, every method trains on all 50,000 images
  grid:
    loss:
      - {hard_weight: 0.1, soft_weight: 0.9}
      - {hard_weight: 1, soft: dkd, soft_options: {non_target_weight: 2},
         soft_weight: {schedule: linear, start: 0.05, end: 1, epochs: 19, per: epoch}}
      - {hard_weight: 1, soft: dkd, soft_options: {non_target_weight: 2}, standardize: true, temperature: 2,
         soft_weight: {schedule: linear, start: 0.45, end: 9, epochs: 19, per: epoch}}
      - {hard_weight: 0.1, soft_weight: 9, standardize: true, temperature: 2}
      - {hard_weight: 1, soft_weight: 2, soft: dist}
      - {hard_weight: 1, soft_weight: 0, feature_weight: 100, features: [{student: layer2, teacher: layer2, loss: fitnet}]}
      - {hard_weight: 1, soft_weight: 0, feature_weight: 1000, features: [
          {student: layer1, teacher: layer1, loss: attention},
          {student: layer2, teacher: layer2, loss: attention},
          {student: layer3, teacher: layer3, loss: attention}]}
      - {hard_weight: 1, soft_weight: 0, feature_weight: 1, features: [{student: pooled, teacher: pooled, loss: rkd}]}
      - {hard_weight: 1, soft_weight: 0, feature_weight: 3000, features: [{student: layer3, teacher: layer3, loss: similarity}]}
      - {hard_weight: 1, soft_weight: 0, feature_weight: 30000, features: [{student: pooled, teacher: pooled, loss: pkt}]}
      - {hard_weight: 1, soft_weight: 0, feature_weight: 50, features: [
          {student: layer1, teacher: layer1, loss: nst},
          {student: layer2, teacher: layer2, loss: nst},
          {student: layer3, teacher: layer3, loss: nst}]}
      - {hard_weight: 1, soft_weight: 0, feature_weight: {schedule: linear, start: 0.03, end: 0.6, epochs: 19, per: epoch}, features: [
          {student: layer1, teacher: layer1_preact, loss: review},
          {student: layer2, teacher: layer2_preact, loss: review},
          {student: layer3, teacher: layer3_preact, loss: review},
          {student: pooled, teacher: pooled, loss: review}]}
