"""The Performer and BERT."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from orchestra.workloads.expression import ExpressionModel, attention, bert, favor
from orchestra.workloads.expression.bert import Bert
from orchestra.workloads.expression.performer import Performer, draw_features, favor_attention

SMALL = {
    "width": 16,
    "layers": 2,
    "heads": 2,
    "feed_forward_width": 24,
    "head_width": 8,
    "dropout": 0,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small(kind, length=30, **settings):
    settings = ExpressionModel(**SMALL | settings)
    return Performer(settings, length - 1) if kind == "performer" else Bert(settings, 7, length)


def test_attention_approaches_softmax_as_features_grow():
    query, key, value = torch.randn(3, 1, 2, 128, 64)
    query, key = query * 0.25, key * 0.25
    exact = scaled_dot_product_attention(query, key, value)
    errors = [
        float((favor_attention(query, key, value, features) - exact).norm() / exact.norm())
        for features in (draw_features(count, 64, [0]) for count in (64, 266, 4096, 32768))
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[1] < 0.08
    assert errors[-1] < 0.01


def test_attention_and_its_gradients_are_those_of_the_formula():
    inputs = torch.randn(3, 2, 3, 20, 8, dtype=torch.float64).mul(2).requires_grad_()
    features = draw_features(12, 8, [0]).double()

    def phi(vectors, axes):
        u = vectors / 8**0.25
        projected = u @ features.T
        exponent = projected - (u**2).sum(-1, keepdim=True) / 2 - projected.amax(axes, keepdim=True)
        return (exponent.exp() + 1e-4) / math.sqrt(12)

    weights = phi(inputs[0], -1) @ phi(inputs[1], (-1, -2)).mT
    expected = weights @ inputs[2] / weights.sum(-1, keepdim=True)
    found = favor_attention(*inputs, features)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sin().sum(), inputs) for output in (found, expected))
    )


def test_features_are_orthogonal_in_blocks_with_gaussian_norms():
    features = draw_features(266, 64, [0])
    products = features[64:128] @ features[64:128].T
    assert (products - products.diag().diag()).abs().max() < 1e-3
    assert features.square().sum(1).mean() == pytest.approx(64, rel=0.05)
    assert features.square().sum(1).std() == pytest.approx(math.sqrt(128), rel=0.2)


def test_features_are_saved_state_and_depend_on_seed_layer_and_draw_alone():
    first, second = small("performer"), small("performer")
    original = first.layers[0].features.clone()
    first.redraw(2)
    first.redraw(3)
    assert not torch.equal(first.layers[0].features, original)
    assert not torch.equal(first.layers[0].features, first.layers[1].features)
    second.redraw(3)
    assert torch.equal(first.layers[1].features, second.layers[1].features)
    other = Performer(ExpressionModel(**SMALL), 29, seed=1)
    assert not torch.equal(other.layers[0].features, original)
    other.load_state_dict(first.state_dict())
    tokens = torch.randint(7, (2, 30))
    assert torch.equal(other(tokens), first(tokens))


def test_the_gene_table_is_frozen_unless_learned_and_tells_genes_apart():
    model = small("performer")
    logits = model(torch.ones(1, 30))
    assert not torch.allclose(logits[0, 0], logits[0, 1])
    assert not model.genes.requires_grad
    assert small("performer", learn_genes=True).genes.requires_grad


@pytest.mark.parametrize("kind", ["performer", "bert"])
def test_a_cells_output_does_not_depend_on_its_batch(kind):
    model, tokens = small(kind).double(), torch.randint(1, 7, (5, 30))
    tokens[0, 12:] = 0
    alone = torch.cat([model(cell[None]) for cell in tokens])
    torch.testing.assert_close(model(tokens), alone, atol=1e-12, rtol=0)


def test_padding_is_hidden_from_bert():
    model, tokens = small("bert").double(), torch.randint(1, 7, (1, 30))
    tokens[0, 12:] = 0
    torch.testing.assert_close(model(tokens)[:, :12], model(tokens[:, :12]), atol=1e-12, rtol=0)


def test_a_bert_layer_is_a_stock_post_norm_layer():
    ours = small("bert").layers[0]
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    stock = torch.nn.TransformerEncoderLayer(16, 2, 24, 0, layer_norm_eps=1e-12, batch_first=True)
    parts = ours.query, ours.key, ours.value
    stock.self_attn.in_proj_weight.data = torch.cat([part.weight for part in parts])
    stock.self_attn.in_proj_bias.data = torch.cat([part.bias for part in parts])
    stock.self_attn.out_proj = ours.attention_output
    stock.linear1, stock.linear2 = ours.expand, ours.contract
    stock.norm1, stock.norm2 = ours.attention_norm, ours.mlp_norm
    states, visible = torch.randn(2, 9, 16), torch.arange(9) < torch.tensor([[9], [4]])
    torch.testing.assert_close(ours(states, visible), stock(states, src_key_padding_mask=~visible))


def saved_for_backward(model, length):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logits = model(torch.randint(1, 7, (1, length)))
    assert logits.requires_grad
    return sum(sizes.values())


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("kind", ["performer", "bert"])
def test_memory_is_linear_in_genes(kind, dropout):
    short, long = (saved_for_backward(small(kind, n, dropout=dropout), n) for n in (300, 1200))
    assert 3 < long / short < 4.1


@pytest.mark.parametrize("kind", ["performer", "bert"])
def test_recomputing_saves_memory_and_keeps_the_gradients(kind):
    results = []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = small(kind, 300, layers=6, activation_checkpointing=recompute, dropout=0.1)
        model(torch.randint(1, 7, (2, 300))).square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
        results.append((gradients, saved_for_backward(model, 300)))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[1][1] < results[0][1] / 3


def test_attention_in_chunks_equals_attention_at_once():
    query, key, value = torch.randn(3, 2, 2, 600, 8)
    visible = torch.arange(600) < torch.tensor([[600], [50]])
    chunked, whole = (bert.attend(query, key, value, visible, rate) for rate in (1e-12, 0))
    np.testing.assert_allclose(chunked, whole, atol=1e-5)


def test_dropout_in_chunks_is_dropout_on_the_weights_with_its_gradients():
    length, rate = 300, 0.3
    query, key = torch.randn(2, 2, 2, length, 8, dtype=torch.float64).unbind()
    value = torch.randn_like(query)
    inputs = [one.requires_grad_() for one in (query, key, value)]
    visible = torch.rand(2, length) < torch.tensor([[1], [0.5]])

    def attended(values):
        torch.manual_seed(1)
        return bert.attend(query, key, values, visible, rate)

    kept = attended(torch.eye(length).double().expand(2, 2, -1, -1)) != 0
    seen = visible[:, None, None].expand_as(kept)
    assert kept[seen].double().mean() == pytest.approx(1 - rate, abs=0.005)
    assert not torch.equal(kept[0, 0], kept[0, 1])
    weights = (query @ key.mT / math.sqrt(8)).masked_fill(~seen, -math.inf).softmax(-1)
    found, expected = (
        [output, *torch.autograd.grad(output.sin().sum(), inputs)]
        for output in (attended(value), weights * kept / (1 - rate) @ value)
    )
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("rate", [0.02, 0.5])
def test_each_weight_is_dropped_alone_and_with_the_same_chance(rate):
    random, trials = np.random.default_rng(0), np.zeros((5000, 20))
    for trial in trials:
        trial[attention.dropped(random, 20, rate).numpy()] = 1
    np.testing.assert_allclose(trials.mean(0), rate, atol=4 * math.sqrt(rate * (1 - rate) / 5000))
    np.testing.assert_allclose(np.corrcoef(trials.T), np.eye(20), atol=0.08)


def test_favor_in_chunks_equals_favor_at_once(monkeypatch):
    inputs = torch.randn(3, 2, 3, 300, 8, dtype=torch.float64).mul(2).requires_grad_()

    def results():
        output = favor_attention(*inputs, draw_features(12, 8, [0]).double())
        return output, *torch.autograd.grad(output.sin().sum(), inputs)

    at_once = results()
    monkeypatch.setattr(favor, "_CACHED_VALUES", 1)
    torch.testing.assert_close(results(), at_once, atol=1e-10, rtol=0)


@pytest.mark.parametrize("kind", ["performer", "bert"])
def test_encoding_some_positions_equals_encoding_all(kind):
    model, tokens = small(kind).double(), torch.randint(1, 7, (3, 30))
    tokens[0, 12:] = 0
    at = torch.randint(30, (3, 5))
    expected = model.encode(tokens).take_along_dim(at[..., None], 1)
    torch.testing.assert_close(model.encode(tokens, at), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("kind", ["performer", "bert"])
def test_bfloat16_stays_close_on_long_rows(kind):
    model, tokens = small(kind, 300, dropout=1e-9), torch.randint(1, 7, (2, 300))
    trained, gradients = [one for one in model.parameters() if one.requires_grad], []
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            parts = torch.autograd.grad(model(tokens).float().square().sum(), trained)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
