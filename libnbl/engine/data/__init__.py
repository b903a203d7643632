"""From a dataset as it was read to the rows of a study: its survey, copies, groups, picked labels and split."""
