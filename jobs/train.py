"""spark-submit jobs/train.py [JOB.toml] [flags], with the flags of `sparknorm train`."""

import sys

from sparknorm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
