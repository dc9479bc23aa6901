"""Runs each export's model card where Orchestra cannot be imported, and keeps what it gave."""

import re
import sys
from pathlib import Path

import torch

sys.modules["orchestra"] = None
for folder in map(Path, sys.argv[1:]):
    example = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(example.replace("PATH", str(folder)), names)
    outputs, kind = names["outputs"], type(names["model"])
    report = kind.from_pretrained(folder, output_loading_info=True)[1]
    assert not report["missing_keys"], (folder, report)
    logits = outputs.logits if "logits" in outputs else outputs.projected_states
    found = {"logits": logits, "class": kind.__name__, "ranked": names.get("ranked")}
    if kind.__name__.endswith("CTC"):
        processor = names["transformers"].AutoProcessor.from_pretrained(folder)
        found["text"] = processor.batch_decode(logits.argmax(-1))[0]
    torch.save(found, folder / "found.pt")
