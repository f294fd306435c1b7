import sys

from kbvqa_hf.cli.main import main

sys.exit(main())
