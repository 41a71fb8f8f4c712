import math

import numpy as np
import pandas as pd
import pytest

from sparknorm import nn
from sparknorm.ml import ModuleTransformer
from tests.spark.support import column


def maps(width, rng):
    layer = nn.BatchNorm(width, weight_init=rng.normal(size=width).tolist())
    layer.running_mean, layer.running_var = rng.normal(size=width), rng.random(width)
    return [nn.MulConstant(0.3), layer, nn.ReLU(), nn.Power(1, -1.7, 0.1)]


NETS = {
    "maps": (3, maps),
    "relu": (2, lambda width, rng: [nn.MulConstant(-1), nn.ReLU()]),
    "l2": (21, lambda width, rng: [*maps(width, rng), nn.Normalize(scale=rng.random(width))]),
    "bare l2": (5, lambda width, rng: [nn.Normalize(eps=0)]),
    "l1": (11, lambda width, rng: [nn.MulConstant(0.7), nn.Normalize(1, eps=0)]),
    "max": (3, lambda width, rng: [nn.Normalize(math.inf, scale=0.3)]),
}


@pytest.mark.parametrize(("dtype", "kind"), [("f4", "float"), ("f8", "double")])
@pytest.mark.parametrize("name", NETS)
def test_the_sql_route_gives_the_bits_of_predict(spark, name, dtype, kind, rng):
    width, layers = NETS[name]
    net, info = nn.Sequential(*layers(width, rng)), np.finfo(dtype)
    units = [0, 1, 1, 1, 1, 1e4, float(info.tiny), float(info.tiny) ** 0.5, float(info.max) / 8]
    x = (rng.normal(size=(90, width)) * np.repeat(units, 10)[:, None]).astype(dtype)
    names = [f"c{i}" for i in range(width)]
    frame = pd.DataFrame(x, columns=names).assign(id=range(len(x)))
    df = spark.createDataFrame(frame, ", ".join([*(f"{n} {kind}" for n in names), "id long"]))
    stage = ModuleTransformer(
        module=net, inputCols=names, outputCol="y", outputType="array<double>", route="sql"
    )
    found, expected = column(stage.transform(df.coalesce(1))), net.predict(x).astype("f8")
    np.testing.assert_array_equal(found.view(np.int64), expected.view(np.int64))
