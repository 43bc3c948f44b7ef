import sys

from samebit.frontend.cli import main

sys.exit(main())
