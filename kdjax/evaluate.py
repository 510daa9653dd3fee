"""python -m kdjax.evaluate"""

import sys

from kdjax.cli.evaluate import main

if __name__ == "__main__":
    sys.exit(main())
