"""Texts and pairs of texts: changing, tokenising and packing them."""
