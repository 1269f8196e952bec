"""`python -m pdconv` and `torchrun -m pdconv`. Importing the package never runs this file."""

import sys

from pdconv.models.cli import main

if __name__ == "__main__":
    sys.exit(main())
