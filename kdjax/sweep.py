"""python -m kdjax.sweep"""

import sys

from kdjax.cli.sweep import main

if __name__ == "__main__":
    sys.exit(main())
