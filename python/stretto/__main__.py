"""`python -m stretto`."""

import sys

from stretto._cli import main

if __name__ == "__main__":
    sys.exit(main())
