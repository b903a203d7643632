import sys

from libnbl.cli import main

sys.exit(main())
