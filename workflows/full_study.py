#!/usr/bin/env python3
"""A whole study, as a script for `ray job submit` and Slurm. Takes `nbl run`'s arguments; STUDY is `paper`."""

import sys

from libnbl.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]], default_study="paper"))
