"""Pixels, and the files, folders and TFDS sets that hold them."""
