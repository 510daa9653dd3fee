"""Pure loss functions and weight schedules. They know nothing of the rest of kdjax."""
