"""Folders of unlabelled digits, and a user who knows what each one shows."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
QUICK = {"heads": ["nb"], "seeds": 1, "find_copies": False}


def write_digits(folder, count, classes=3, place=lambda number, name: ""):
    """Write images whose file names end in their class. `place` gives each one's subfolder."""
    X, y = load_digits(n_class=classes, return_X_y=True)
    for number, (pixels, code) in enumerate(zip(X[:count], y, strict=False)):
        file = folder / place(number, NAMES[code]) / f"{number}-{NAMES[code]}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels.reshape(8, 8) * 15).astype(np.uint8)).save(file)
    return folder


def truth(path):
    return Path(path).stem.rpartition("-")[2]


def read_rows(table, delimiter=","):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def write_rows(table, rows, encoding="utf-8", **options):
    with table.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


def fill_in(table, most=None, label=truth):
    rows = read_rows(table)
    for row in [row for row in rows if not row["label"]][:most]:
        row["label"] = label(row["path"])
    write_rows(table, rows)
    return rows


def labels_in(table, delimiter=","):
    return {row["path"]: row["label"] for row in read_rows(table, delimiter) if row["label"]}
