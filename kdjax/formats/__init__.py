"""Models as files: our own folders, PyTorch, the Hugging Face Hub and ONNX."""
