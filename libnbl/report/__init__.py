"""Tables in, figures and one self-contained page out. Nothing is fitted here."""
