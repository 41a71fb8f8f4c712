"""Save, load, run and train large models with Spark's default heap and message size."""

import sys
import time

import numpy as np

from sparknorm import nn, optim
from sparknorm.ml import ModuleTransformer, NNClassifier
from sparknorm.spark.local import start_spark

master, folder = sys.argv[1:]
mount = {"spark.hadoop.fs.viewfs.mounttable.store.link./data": f"file://{folder}"}
spark = start_spark(master, {"spark.driver.memory": "1g", "spark.log.level": "ERROR", **mount})
x = np.random.default_rng(0).random((8, 64), np.float32)
rows = [(row.tolist(), i % 2) for i, row in enumerate(x)]
df = spark.createDataFrame(rows, "x array<float>, label int")


def net_of(megabytes):
    width = int((megabytes * 2**20 / 4) ** 0.5)
    return nn.Sequential(nn.Linear(64, width), nn.Linear(width, width), nn.Linear(width, 2))


def done(step):
    print(f"{time.strftime('%X')} {step}", flush=True)


net = net_of(500)
done("made")
ModuleTransformer(module=net, inputCol="x").save("viewfs://store/data/stage")
done("saved")
stage = ModuleTransformer.load("viewfs://store/data/stage")
assert stage.module == net
done("loaded")
assert np.array_equal([row.output for row in stage.transform(df).collect()], net.predict(x))
done("transformed")

net, options = net_of(200), {"optimizer": optim.SGD(0.01), "criterion": nn.CrossEntropy()}
estimator = NNClassifier(module=net, featuresCol="x", numWorkers=2, maxEpochs=1, **options)
model = estimator.setCheckpointDir("viewfs://store/data/run").fit(df)
done("trained")
assert model.module == optim.fit(net, x, np.arange(8) % 2, max_epochs=1, **options).module
done("the weights are those of a fit on arrays")
