"""python -m tests.deployment.dynamic_job FOLDER: ask two executors on demand for three workers.

SPARKNORM_TEST_MASTER may name a Spark Connect server that has such executors.
"""

import os
import sys
from pathlib import Path

from sparknorm.spark.local import start_spark
from tests.optim.support import mlp
from tests.spark.support import table
from tests.spark.test_faults import executor_killer
from tests.spark.test_training import X, Y, classifier, on_arrays, saboteur

folder = Path(sys.argv[1])
settings = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.executor.cores": "1",
    "spark.log.level": "ERROR",
}
server = os.environ.get("SPARKNORM_TEST_MASTER")
spark = start_spark(server) if server else start_spark("local-cluster[2,1,1024]", settings)
net = mlp().add(saboteur(folder / "struck", executor_killer()))
estimator = classifier(net, numWorkers=3, workerWait=60, checkpointDir=folder, checkpointInterval=4)
model = estimator.fit(table(spark, X, label=Y))
print("the same bits:", model.module == on_arrays(net).module)
spark.stop()
