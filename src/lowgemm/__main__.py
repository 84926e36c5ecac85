import sys

from lowgemm.cli.main import main

sys.exit(main())
