# For your own images, in FOLDER/train/CLASS/*, when most have labels. See docs/images.md.
#   python -m kdjax.train --config folder data.source=FOLDER
workdir: runs/folder
data:
  source: images
teacher:
  weights: hf:facebook/dinov2-small
  finetune: head             # a linear head for your classes, on features that are computed once
student:
  weights: hf:timm/mobilenetv2_100.ra_in1k   # or `model: mobilenet_v2`, to start from nothing
  input_size: 96             # small enough for a CPU; with a GPU, use 224
loss:
  temperature: 2
  hard_weight: 0.3
  soft_weight: rest
train:
  epochs: auto
  effort: 0.5                # raise it for a better student, if you can wait
  batch_size: 32
  learning_rate: 1e-3
  schedule: cosine
  warmup_epochs: 0.5
  evaluate_every: 4
  augment: {crop: 0.5, flip: true, student_only: true}   # remove flip if left and right matter
