"""python -m kdjax.train"""

import sys

from kdjax.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
