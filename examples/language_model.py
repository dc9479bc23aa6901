"""A small `transformers` language model, on the bytes of text that Ray Data reads.

python examples/language_model.py data.path=corpus.txt [KEY=VALUE ...]
"""

import sys

import ray.data
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import orchestra

END = 256
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


class LanguageModel(orchestra.Workload):
    packages = ("transformers",)

    def source(self):
        length = self.config.data.length

        def tokenize(lines):
            texts = [line.encode() for line in lines["text"]]
            return orchestra.token_rows(texts, length, pack=True, separator=END)

        return ray.data.read_text(self.config.data.path).map_batches(tokenize, batch_size=None)

    def model(self, dataset):
        config = LlamaConfig(vocab_size=END + 1, num_hidden_layers=2, **SIZES)
        config.tie_word_embeddings = True
        return LlamaForCausalLM(config)

    def step(self, model, batch):
        tokens = batch["tokens"].long()
        real = torch.arange(tokens.shape[1], device=tokens.device) < batch["length"][:, None]
        labels = tokens.masked_fill(~real, -100)
        # A causal model divides by this, so its loss is a sum. BERT would ignore it.
        total = model(tokens, labels=labels, num_items_in_batch=1, use_cache=False).loss
        return {"loss": orchestra.Mean(total, real[:, 1:].sum())}


if __name__ == "__main__":
    settings = dict(word.split("=", 1) for word in sys.argv[1:])
    run = orchestra.pretrain(LanguageModel(), {"data.length": 64, "train.steps": 200, **settings})
    print(run.path, run.summary["valid"])
