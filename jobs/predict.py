"""spark-submit jobs/predict.py [JOB.toml] [flags], with the flags of `sparknorm predict`."""

import sys

from sparknorm.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
