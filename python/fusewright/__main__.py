import sys

from fusewright.cli.main import main

sys.exit(main())
