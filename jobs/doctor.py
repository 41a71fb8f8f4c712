"""spark-submit jobs/doctor.py [JOB.toml] [flags], with the flags of `sparknorm doctor`."""

import sys

from sparknorm.cli import main

if __name__ == "__main__":
    main(["doctor", *sys.argv[1:]])
