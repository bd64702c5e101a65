import sys

from fusewright.cli import main

sys.exit(main())
