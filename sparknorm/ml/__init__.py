"""`pyspark.ml` stages. Each takes its params as keywords; `explainParams()` lists them."""

from sparknorm.ml.conversion import as_stage
from sparknorm.ml.features import BatchNormEstimator, ModuleTransformer
from sparknorm.ml.predictors import NNClassificationModel, NNRegressionModel
from sparknorm.ml.scaler import Scaler, ScalerModel
from sparknorm.ml.training import NNClassifier, NNRegressor

__all__ = [
    "BatchNormEstimator",
    "ModuleTransformer",
    "NNClassificationModel",
    "NNClassifier",
    "NNRegressionModel",
    "NNRegressor",
    "Scaler",
    "ScalerModel",
    "as_stage",
]
