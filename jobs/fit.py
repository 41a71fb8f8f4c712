"""spark-submit jobs/fit.py [JOB.toml] [flags], with the flags of `sparknorm fit`."""

import sys

from sparknorm.cli import main

if __name__ == "__main__":
    main(["fit", *sys.argv[1:]])
