import sys

from mpirpc.cli import main

sys.exit(main())
