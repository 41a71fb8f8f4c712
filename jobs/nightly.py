"""spark-submit jobs/nightly.py [JOB.toml] [flags], with the flags of `sparknorm predict`.

It scores only the partitions that are new or changed, or that another model scored. Name their
columns with --partition-by, or with partition_by in the [output] of a job file.
"""

import sys

from sparknorm.cli import main

if __name__ == "__main__":
    main(["predict", "--incremental", *sys.argv[1:]])
