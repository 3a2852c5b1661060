"""Apart from the campaign, since multiprocessing would import any other main module again in each agent."""

import sys

from tests.generated.campaign import main

sys.exit(main())
