"""The files that a command names, for which it starts Spark early if any of them is a URI."""

from sparknorm.cli.job import config
from sparknorm.files import AnyPath, is_remote, located


def reached(path: str, section: config.Spark | None = None) -> AnyPath:
    """`path`, with the session running that it takes to open it."""
    if is_remote(path):
        from sparknorm.cli.job.session import open_session

        open_session(section or config.Spark())
    return located(path)


def reach_models_of(job: config.Job) -> None:
    """A job opens and checks its model files before it would otherwise start Spark."""
    paths = job.model.path, job.model.weights, job.train.solver, job.fit.update, job.output.model
    for path in filter(None, paths):
        reached(path, job.spark)
