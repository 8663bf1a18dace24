"""`python -m nnkit`."""

import sys

from nnkit._diagnose.command import main

if __name__ == "__main__":
    sys.exit(main())
