"""Reads the records of files and Hugging Face datasets, for tables and language models alike."""
