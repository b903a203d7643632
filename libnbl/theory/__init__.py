"""Arrays in, the papers' quantities out."""
