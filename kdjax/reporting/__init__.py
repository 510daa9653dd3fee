"""What people see of a run: progress, metrics files, the verdict and the report."""
