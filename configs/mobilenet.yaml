# ImageNet's ResNet-18, fine-tuned, teaches a MobileNet-V2 through its logits and two middle layers.
#   python -m kdjax.train --config mobilenet data.source=FOLDER
workdir: runs/mobilenet
data:
  source: tfds:imagenette/320px-v2
  image_size: 224
teacher:
  weights: hf:timm/resnet18.a1_in1k
  finetune: true
  train: {epochs: 5, batch_size: 64, learning_rate: 1e-3, schedule: cosine, warmup_epochs: 0.5, augment: {crop: 0.5, flip: true}}
student:
  model: mobilenet_v2
loss:
  preset: large_gap
  soft_weight: {schedule: cosine, start: 0.1, end: 0.5}
  features:
    - {student: layer2, teacher: layer2}
    - {student: layer3, teacher: layer3}
train:
  epochs: 60
  batch_size: 64
  learning_rate: 3e-3
  weight_decay: 0.05
  schedule: cosine
  warmup_epochs: 1
  augment: {crop: 0.5, flip: true}
