"""Checks for layers of your own. The pytest plugin `sparknorm.testing.fixtures` adds Spark."""

from sparknorm.collective import Collective, run_on_threads
from sparknorm.testing.module_checks import check_module

__all__ = ["Collective", "check_module", "run_on_threads"]
