"""A study from its file to its report: what to compute, where it is kept, and where it runs."""
