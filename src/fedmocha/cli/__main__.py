"""`python -m fedmocha.cli`."""

import sys

from fedmocha.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
