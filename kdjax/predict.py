"""python -m kdjax.predict"""

import sys

from kdjax.cli.predict import main

if __name__ == "__main__":
    sys.exit(main())
