"""python -m kdjax.export"""

import sys

from kdjax.cli.export import main

if __name__ == "__main__":
    sys.exit(main())
