"""Single-cell expression: scBERT's Performer on bins, and Geneformer's BERT on ranks."""

from orchestra.workloads.expression.settings import (
    ExpressionData,
    ExpressionModel,
    ExpressionObjective,
)
from orchestra.workloads.expression.source import ExpressionSource
from orchestra.workloads.expression.workload import Expression

__all__ = [
    "Expression",
    "ExpressionData",
    "ExpressionModel",
    "ExpressionObjective",
    "ExpressionSource",
]
