"""Asking for labels: the table that keeps them, what to ask next, and how good the classifier has become."""
