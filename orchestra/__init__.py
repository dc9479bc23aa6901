"""Pretrain a model on your own files, on a laptop or a Ray cluster.

The public names live here, and each is imported when it is first used. The modules below are
private, but for what each package in `orchestra.workloads` exports.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from orchestra.commands.clean import clean as clean
    from orchestra.commands.doctor import doctor as doctor
    from orchestra.commands.embed import embed as embed
    from orchestra.commands.estimate import estimate as estimate
    from orchestra.commands.evaluate import evaluate as evaluate
    from orchestra.commands.export import export as export
    from orchestra.commands.finetune import finetune as finetune
    from orchestra.commands.predict import predict as predict
    from orchestra.commands.prepare import prepare as prepare
    from orchestra.commands.pretrain import Run as Run
    from orchestra.commands.pretrain import pretrain as pretrain
    from orchestra.commands.probe import probe as probe
    from orchestra.commands.report import report as report
    from orchestra.commands.runs import list_runs as list_runs
    from orchestra.config.fields import setting as setting
    from orchestra.config.schema import Config as Config
    from orchestra.config.schema import DataSettings as DataSettings
    from orchestra.contract.arrays import ArraySource as ArraySource
    from orchestra.contract.batch import Batch as Batch
    from orchestra.contract.columns import token_rows as token_rows
    from orchestra.contract.encoded import Encoded as Encoded
    from orchestra.contract.hdf5 import check_hdf5 as check_hdf5
    from orchestra.contract.inputs import InputFile as InputFile
    from orchestra.contract.inputs import find_files as find_files
    from orchestra.contract.metrics import Confusion as Confusion
    from orchestra.contract.metrics import Mean as Mean
    from orchestra.contract.metrics import MetricState as MetricState
    from orchestra.contract.outputs import escape_formula as escape_formula
    from orchestra.contract.outputs import output_file as output_file
    from orchestra.contract.source import Dataset as Dataset
    from orchestra.contract.source import Rows as Rows
    from orchestra.contract.source import Skipped as Skipped
    from orchestra.contract.source import Source as Source
    from orchestra.contract.source import Totals as Totals
    from orchestra.contract.splits import distinct_names as distinct_names
    from orchestra.contract.splits import held_out as held_out
    from orchestra.contract.splits import least_fraction as least_fraction
    from orchestra.contract.stock import Head as Head
    from orchestra.contract.stock import StockForm as StockForm
    from orchestra.contract.stock import tokenizer_files as tokenizer_files
    from orchestra.contract.tables import Table as Table
    from orchestra.contract.workload import Check as Check
    from orchestra.contract.workload import Positions as Positions
    from orchestra.contract.workload import Workload as Workload
    from orchestra.errors import ConfigError as ConfigError
    from orchestra.errors import InputError as InputError
    from orchestra.errors import NodeCheckError as NodeCheckError
    from orchestra.errors import OrchestraError as OrchestraError
    from orchestra.errors import StorageError as StorageError
    from orchestra.errors import TrainingError as TrainingError
    from orchestra.inference.job import ModelJob as ModelJob
    from orchestra.inference.load import load as load
    from orchestra.inference.load import load_workload as load_workload

_HOMES = {
    "ArraySource": "contract.arrays",
    "Batch": "contract.batch",
    "Check": "contract.workload",
    "Config": "config.schema",
    "ConfigError": "errors",
    "Confusion": "contract.metrics",
    "DataSettings": "config.schema",
    "Dataset": "contract.source",
    "Encoded": "contract.encoded",
    "Head": "contract.stock",
    "InputError": "errors",
    "InputFile": "contract.inputs",
    "Mean": "contract.metrics",
    "MetricState": "contract.metrics",
    "ModelJob": "inference.job",
    "NodeCheckError": "errors",
    "OrchestraError": "errors",
    "Positions": "contract.workload",
    "Rows": "contract.source",
    "Run": "commands.pretrain",
    "Skipped": "contract.source",
    "Source": "contract.source",
    "StockForm": "contract.stock",
    "StorageError": "errors",
    "Table": "contract.tables",
    "Totals": "contract.source",
    "TrainingError": "errors",
    "Workload": "contract.workload",
    "check_hdf5": "contract.hdf5",
    "clean": "commands.clean",
    "distinct_names": "contract.splits",
    "doctor": "commands.doctor",
    "embed": "commands.embed",
    "estimate": "commands.estimate",
    "escape_formula": "contract.outputs",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "find_files": "contract.inputs",
    "finetune": "commands.finetune",
    "held_out": "contract.splits",
    "least_fraction": "contract.splits",
    "list_runs": "commands.runs",
    "load": "inference.load",
    "load_workload": "inference.load",
    "output_file": "contract.outputs",
    "predict": "commands.predict",
    "prepare": "commands.prepare",
    "pretrain": "commands.pretrain",
    "probe": "commands.probe",
    "report": "commands.report",
    "setting": "config.fields",
    "token_rows": "contract.columns",
    "tokenizer_files": "contract.stock",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'orchestra' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"orchestra.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
