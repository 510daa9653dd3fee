"""Files of named columns: what they hold, and rows of numbers and categories."""
