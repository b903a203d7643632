"""Matrices that are computed on a block of rows at a time, so that they may exceed memory and span many workers."""
