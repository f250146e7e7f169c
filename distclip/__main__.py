"""`python -m distclip`."""

import sys

from distclip._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
