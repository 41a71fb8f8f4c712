"""Run by test_two_hosts.py, on the first host: train across both, cut the link, and resume."""

import subprocess
import sys

import pytest

from sparknorm import nn, optim
from sparknorm.errors import CommunicationError
from sparknorm.ml import NNClassifier
from sparknorm.spark.local import start_spark
from sparknorm.spark.training import cluster
from tests.deployment.support import wait_for
from tests.optim.support import assert_same_weights, blobs, mlp
from tests.spark.support import table

CUT = """
table ip cut {
    chain arriving { type filter hook input priority 0; iifname "link" tcp dport 41000-41099 drop; }
}
"""

master, folder = sys.argv[1:]
secured = {
    "spark.authenticate": "true",
    "spark.authenticate.secret": "test",
    "spark.network.crypto.enabled": "true",
}
spark = start_spark(
    master, {"spark.sparknorm.ports": "41000-41099", "spark.ui.enabled": "false", **secured}
)
assert cluster.network_of(spark, 1).credentials.encrypt
wait_for(lambda: cluster.slots(spark) == 2)

net, (x, y), sgd = mlp(), blobs(200), optim.SGD(0.01)
df = table(spark, x, label=y)
estimator = NNClassifier(
    module=net, optimizer=sgd, featuresCol="x", batchSize=20, maxEpochs=200, numWorkers=2
)
expected = optim.fit(
    net, x, y, optimizer=sgd, criterion=nn.CrossEntropy(), batch_size=20, max_epochs=200
)
assert_same_weights(estimator.fit(df).module, expected.module)


def cut_the_link(record):
    if record["step"] == 20:
        subprocess.run(["nft", "-f", "-"], input=CUT, text=True, check=True)


estimator.setParams(checkpointDir=folder, timeout=10, maxRestarts=0)
with pytest.raises(
    CommunicationError,
    match=r"(heard nothing from worker \d|not answer) at tcp://10\.77\.0\.[12]:410",
):
    estimator.setProgressCallback(cut_the_link).fit(df)
subprocess.run(["nft", "delete", "table", "ip", "cut"], check=True)
assert_same_weights(estimator.setProgressCallback(None).fit(df).module, expected.module)
print("two hosts: done")
