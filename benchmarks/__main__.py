"""python -m benchmarks [GROUP ...]: print the table, and leave it with a chart in output/bench."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    cold_start,
    command_line,
    kernels,
    pipelines,
    pretrained,
    report,
    resnet,
    scaling,
    serving,
    tables,
    training,
)
from sparknorm.spark.local import start_spark

ON_ARRAYS = {
    "batch-norm": kernels.batch_norm,
    "inference": kernels.inference,
    "mlp-step": training.mlp_step,
    "categories": tables.categories,
    "serving": serving.one_row,
}
ON_SPARK = {
    "statistics": pipelines.statistics,
    "vector-statistics": pipelines.vector_statistics,
    "transforms": pipelines.transforms,
    "files": pipelines.files,
    "scalars": pipelines.scalars,
    "scaler-fits": scaling.fits,
    "scaler-groups": scaling.groups,
    "scaler-updates": scaling.updates,
    "mlp": training.mlp,
    "adult": tables.adult,
    "raw-rows": tables.raw_rows,
    "convolutional": training.convolutional,
    "resnet": resnet.inference,
    "embeddings": pretrained.embeddings,
    "vit": pretrained.vit,
    "resnet-50": pretrained.resnet50,
}
GROUPS = [*ON_ARRAYS, *ON_SPARK, "command-line", "cold-start"]


def measure(groups, scratch):
    for name in filter(groups.__contains__, ON_ARRAYS):
        yield from ON_ARRAYS[name]()
    if chosen := [name for name in ON_SPARK if name in groups]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
        spark = start_spark("local[2]", {"spark.driver.memory": "6g", "spark.log.level": "ERROR"})
        for name in chosen:
            yield from ON_SPARK[name](spark, scratch)
        spark.stop()
    if "command-line" in groups:
        yield from command_line.small_fit(scratch)


def main(groups):
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"unknown group {min(unknown)}; choose from {', '.join(GROUPS)}")
    results, lines = [], []

    def emit(line):
        lines.append(line)
        print(line, flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        emit(report.HEADER)
        for result in measure(groups, Path(scratch)):
            results.append(result)
            emit("\n".join(report.table_rows(result)))
        if "cold-start" in groups:
            emit(
                "\n| First batch | New host | Kernels compiled | Second worker | Kernels compiled |"
            )
            emit("|---|---|---|---|---|")
            for row in cold_start.first_batches(Path(scratch)):
                emit("| {} | {:.1f} s | {} | {:.1f} s | {} |".format(*row))
    folder = Path("output/bench")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text("\n".join(lines) + "\n")
    if results:
        report.draw(results, folder / "performance.png")


if __name__ == "__main__":
    main(sys.argv[1:] or GROUPS)
