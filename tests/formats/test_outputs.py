"""What each command prints with `--json`. Keys may be added, and none may go."""

from tests.formats.frozen import thaw_tuned

SUMMARY = "path status step parameters workers restarts steps_lost train valid faults wall_s"
BLOCKS = "path fingerprint splits.train.rows splits.valid.blocks skipped"
PROBED = "accuracy deviation macro_f1 by_split width"
KEYS = {
    "evaluate": "path step rows loss baselines skipped",
    "embed": "path step rows width skipped",
    "probe": "path step items classes splits skipped largest_class untrained simple_features "
    + " ".join(f"pretrained.{key}" for key in PROBED.split()),
    "finetune": f"{SUMMARY} test.items test.interval test.verdict test.also_in_training "
    + " ".join(
        f"test.{whose}{metric}"
        for whose in ("", "baselines.constant.", "baselines.simple_features.")
        for metric in ("accuracy", "macro_f1", "mcc", "auroc")
    ),
    "predict": "path step task classes rows skipped",
    "export": "path step parameters files",
    "score": "path scored skipped",
    "track": "path scored skipped",
    "generate": "path sequences length window seed",
    "status": f"{SUMMARY} kept_share steps valid.loss valid.rows valid.baselines "
    "best_checkpoint.step best_checkpoint.loss best_checkpoint.path",
    "runs": "path runs.name runs.status runs.step runs.best_loss runs.bytes runs.settings",
    "clean": "path deleted bytes doubts items.kind items.path items.bytes",
    "report": "path",
    "resume": f"{SUMMARY} kept_share",
    "init_from": f"{SUMMARY} peak_memory_bytes "
    "train.loss train.lr train.grad_norm train.epoch train.rows_per_s",
    "inspect": f"{BLOCKS} rows",
    "prepare": BLOCKS,
    "estimate": "parameters micro_batch_size peak_memory_bytes steps_per_s hours epochs disk_bytes "
    "workers device precision compile steps blocks_bytes checkpoint_bytes",
    "doctor": "ok nodes.node nodes.ok "
    + " ".join(f"nodes.checks.{key}" for key in ("name", "status", "detail", "remedy")),
    "recipes": "recipes.demo",
    "recipe": "name settings.train.steps",
}


def keys_of(value, prefix=""):
    for item in value if isinstance(value, list) else [value]:
        for key, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + key
            yield from keys_of(inner, f"{prefix}{key}.")


def test_every_command_prints_the_keys_that_it_did(cli, commands, genome, tmp_path):
    small = [f"data.path={genome.input}", "data.length=32", "train.batch_size=2"]
    words = commands(genome.run) | {
        "inspect": ["inspect", genome.blocks],
        "prepare": ["prepare", "demo", *small, "cluster.address=none"],
        "estimate": ["estimate", "demo", *small, "train.steps=3", "cluster.address=none"],
        "predict": [
            "predict",
            thaw_tuned(tmp_path) / "export",
            genome.input,
            tmp_path / "p.csv",
            "cluster.address=none",
        ],
        "track": ["genome", "track", genome.run, tmp_path / "items.fa", "s0", tmp_path / "t.bg"],
        "generate": ["genome", "generate", genome.run, "--length", "3", tmp_path / "new.fa"],
        "runs": ["runs", genome.run.parent],
        "clean": ["clean", tmp_path / "unused"],
        "doctor": ["doctor", "cluster.address=none"],
        "recipes": ["recipes"],
        "recipe": ["recipes", "demo"],
    }
    cli(*words["prepare"], f"run.storage={tmp_path / 'unused'}")
    assert words.keys() == KEYS.keys()
    for name, expected in KEYS.items():
        status, printed = cli(*words[name])
        assert (status, set(expected.split()) - set(keys_of(printed))) == (0, set()), printed
