"""Subsets, scaling, metrics, and the one loop that fits a head and scores it."""
