"""`python -m nnkit`."""

import sys

from nnkit._diagnose.command import main

if __name__ == "__main__":
    # The import is over, and with it the work of `_failed_import`.
    sys.excepthook = sys.__excepthook__
    sys.exit(main())
