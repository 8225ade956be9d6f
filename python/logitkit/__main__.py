"""`python -m logitkit` is the `logitkit` command."""

import sys

from logitkit._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
