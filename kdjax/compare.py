"""python -m kdjax.compare"""

import sys

from kdjax.cli.compare import main

if __name__ == "__main__":
    sys.exit(main())
