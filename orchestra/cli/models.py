"""The verbs that take a trained model: `evaluate`, `embed`, `probe`, `finetune` and others."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from orchestra.cli.command import (
    INPUT_HELP,
    Command,
    Result,
    add_run_arguments,
    workload_and_layers,
    workload_and_settings,
)
from orchestra.cli.training import run_result
from orchestra.errors import ConfigError

if TYPE_CHECKING:
    from orchestra.inference.labelling import Labels


def _evaluate(options: Namespace) -> Result:
    workload, layer = workload_and_settings(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.evaluate import run_evaluate

    with live_progress() as progress:
        fields = run_evaluate(options.run_dir, layer, options.checkpoint, workload, progress)
    return Result(fields, lambda: _show_evaluate(fields))


def _show_evaluate(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import metric_lines, print_sources, print_table
    from orchestra.runs.mixture import mix_of

    step = "" if fields["step"] is None else f", step {fields['step']:,}"
    seen = ", among them rows that the model was trained on" * fields["includes_training_rows"]
    lines = [("Model", f"{fields['path']}{step}"), ("Rows", f"{fields['rows']:,}{seen}")]
    lines += metric_lines(fields)
    lines += [("Skipped", f"{round(n, 2):,} {reason}") for reason, n in fields["skipped"].items()]
    print_table(lines)
    print_sources({name: {"valid": own} for name, own in mix_of(fields).items()})


EVALUATE = Command(
    "measure a run's loss on its held-out rows, or on data.path=INPUT", add_run_arguments, _evaluate
)


def _embed_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, input=INPUT_HELP, out_file="a .parquet file, or a new .h5ad")
    parser.add_argument(
        "--windows", action="store_true", help="write a row for each window of data.length"
    )


def _embed(options: Namespace) -> Result:
    workload, layers = workload_and_layers(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.embed import run_embed

    out, windows, checkpoint = options.out_file, options.windows, options.checkpoint
    with live_progress() as progress:
        fields = run_embed(options.run_dir, layers, out, windows, checkpoint, workload, progress)
    return Result(fields, lambda: _show_embed(fields))


def _show_embed(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table

    print_table(
        [
            ("Embeddings", fields["path"]),
            ("Rows", f"{fields['rows']:,}, of width {fields['width']:,}"),
            *(("No embedding", f"{n:,}: {reason}") for reason, n in fields["skipped"].items()),
        ]
    )


EMBED = Command("write a vector for each sequence, recording or cell", _embed_arguments, _embed)


_KINDS = ("pretrained", "untrained", "simple_features")


def _label_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, input=INPUT_HELP)
    parser.add_argument(
        "--labels",
        metavar="FILE_OR_COLUMN",
        help="a table of names and labels, or a column of the input (`label`, or its folders)",
    )
    parser.add_argument("--column", metavar="NAME", help="the table's column of labels")
    parser.add_argument(
        "--groups",
        metavar="NAME",
        help="a column to hold out whole, or none (the speaker or donor)",
    )
    parser.add_argument(
        "--missing", metavar="WORDS", help="the labels that stand for none, with commas between"
    )


def _labels(options: Namespace) -> "Labels":
    from orchestra.inference.labelling import Labels

    missing = None if options.missing is None else options.missing.split(",")
    return Labels(options.labels, options.column, options.groups, missing)


def _probe(options: Namespace) -> Result:
    workload, layers = workload_and_layers(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.probe import run_probe

    labels = _labels(options)
    with live_progress() as progress:
        fields = run_probe(options.run_dir, layers, labels, options.checkpoint, workload, progress)
    return Result(fields, lambda: _show_probe(fields))


def _show_probe(fields: Mapping[str, Any]) -> None:
    from orchestra.cli.display import print_table

    classes, largest = len(fields["classes"]), fields["largest_class"]
    print_table(
        [
            ("Items", f"{fields['items']:,} in {classes:,} classes; the largest has {largest:.1%}"),
            ("Splits", fields["splits"]),
            ("Grouped by", fields["groups"] or "nothing"),
            *(("Left out", f"{count:,}: {reason}") for reason, count in fields["skipped"].items()),
        ]
    )
    print()
    print_table(
        [
            (
                kind.replace("_", " ").capitalize(),
                f"{found['accuracy']:.1%} ± {found['deviation']:.1%}",
                f"{found['macro_f1']:.3f}",
                f"{found['width']:,}",
            )
            for kind in _KINDS
            if (found := fields[kind])
        ],
        ("Vectors", "Accuracy", "Macro F1", "Width"),
    )


PROBE = Command(
    "see how well a linear probe reads labels from embeddings", _label_arguments, _probe
)


def _finetune_arguments(parser: ArgumentParser) -> None:
    _label_arguments(parser)
    parser.add_argument(
        "--task",
        metavar="KIND",
        help="class, labels (several for an item), number, positions or text (what the labels are)",
    )
    parser.add_argument(
        "--from-scratch", action="store_true", help="start from random weights, for comparison"
    )


def _finetune(options: Namespace) -> Result:
    workload, layers = workload_and_layers(options)
    from orchestra.cli.display import live_progress
    from orchestra.commands.finetune import FineTuning, run_finetune

    chosen = _labels(options), options.task, options.from_scratch, options.checkpoint
    with live_progress() as progress:
        run = run_finetune(FineTuning(options.run_dir, layers, *chosen, workload), progress)
    return run_result(run, options)


FINETUNE = Command("train a model on your labels, and test it", _finetune_arguments, _finetune)


def _predict_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, input=INPUT_HELP, out_file="a .csv, .tsv, .parquet or new .h5ad file")


def _predict(options: Namespace) -> Result:
    workload, layers = workload_and_layers(options)
    from orchestra.cli.display import live_progress, print_table
    from orchestra.commands.predict import run_predict

    out, checkpoint = options.out_file, options.checkpoint
    with live_progress() as progress:
        fields = run_predict(options.run_dir, layers, out, checkpoint, workload, progress)
    lines = [("Predictions", fields["path"]), ("Rows", f"{fields['rows']:,}")]
    lines += [("No prediction", f"{n:,}: {reason}") for reason, n in fields["skipped"].items()]
    return Result(fields, lambda: print_table(lines))


PREDICT = Command("write a fine-tuned model's answer for each item", _predict_arguments, _predict)


def _export_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, out_dir="a new or empty directory")
    parser.add_argument(
        "--with-code", action="store_true", help="add a model file, if transformers lacks the model"
    )


def _export(options: Namespace) -> Result:
    from orchestra.cli.display import live_progress, print_table
    from orchestra.commands.export import export

    workload, settings = workload_and_settings(options)
    for key in settings.values:
        raise ConfigError(f"An export keeps the run's settings. Remove {key}.")
    with live_progress():
        made = export(
            options.run_dir,
            options.out_dir,
            checkpoint=options.checkpoint,
            workload=workload,
            with_code=options.with_code,
        )
    lines = [
        ("Export", made.path),
        ("Step", "unknown" if made.step is None else f"{made.step:,}"),
        ("Parameters", f"{made.parameters:,}"),
        ("Files", ", ".join(made.files)),
    ]
    return Result(asdict(made), lambda: print_table(lines))


EXPORT = Command("write a run's weights, config and model card", _export_arguments, _export)
