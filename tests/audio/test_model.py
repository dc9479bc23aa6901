import math

import numpy as np
import pytest
import torch
from torch.nn.functional import gumbel_softmax
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from orchestra import Batch
from orchestra.workloads.audio import Audio, AudioModel
from orchestra.workloads.audio.model import APC, Quantizer
from orchestra.workloads.audio.objective import CodebookUse, baselines, predict_ahead

LENGTHS = [30, 6, 17, 1, 5, 24]


def small_model(codes=None, dropout=0.0):
    torch.manual_seed(0)
    return APC(8, AudioModel(width=16, dropout=dropout, codes=codes))


def padded_batch(lengths=LENGTHS, padding=0.0, frames=40, training=True):
    features = torch.full((len(lengths), frames, 8), padding)
    for row, length in enumerate(lengths):
        features[row, :length] = torch.randn(length, 8, generator=torch.manual_seed(length))
    length = torch.tensor(lengths, dtype=torch.int32)
    return Batch({"features": features, "length": length}, length.long(), training=training)


def loss_and_gradient(model, batch, codes):
    loss = predict_ahead(model, batch, 5, codes)["loss"].arrays
    gradients = torch.autograd.grad(loss["total"], list(model.parameters()))
    return loss["total"].detach(), loss["count"], torch.cat([g.flatten() for g in gradients])


def test_tensors_have_s3prls_names_and_shapes():
    state = APC(80, AudioModel(codes=512)).state_dict()
    expected = {"postnet.weight": (80, 512), "postnet.bias": (80,)}
    for layer, inputs in enumerate((80, 512, 512)):
        shapes = {"weight_ih": (1536, inputs), "weight_hh": (1536, 512)}
        for name, shape in {**shapes, "bias_ih": (1536,), "bias_hh": (1536,)}.items():
            expected[f"rnn_layers.{layer}.{name}_l0"] = shape
    expected["vq_layers.0.vq_logits.weight"] = (512, 512)
    expected["vq_layers.0.vq_logits.bias"] = (512,)
    expected["vq_layers.0.codebook_CxE.weight"] = (512, 512)
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == expected


def test_loss_and_baselines_equal_a_packed_computation_row_by_row():
    model, batch = small_model(), padded_batch()
    states = features = batch["features"]
    for layer, gru in enumerate(model.rnn_layers):
        packed = pack_padded_sequence(states, LENGTHS, batch_first=True, enforce_sorted=False)
        output = pad_packed_sequence(gru(packed)[0], batch_first=True, total_length=40)[0]
        states = output if layer == 0 else output + states
    guesses = {"loss": model.postnet(states).detach(), "copy": features, "zero": features * 0}
    with torch.no_grad():
        metrics = {**predict_ahead(model, batch, 5, None), **baselines(batch, 5)}
    for name, guess in guesses.items():
        errors = [
            (guess[row, t] - features[row, t + 5]).abs().mean().item()
            for row, length in enumerate(LENGTHS)
            for t in range(length - 5)
        ]
        assert metrics[name].compute() == pytest.approx(np.mean(errors), rel=1e-5)


@pytest.mark.parametrize("codes", [None, 12])
@pytest.mark.parametrize("padding", [math.nan, math.inf, 1e30])
def test_padding_reaches_neither_loss_nor_gradient_nor_output(codes, padding):
    model, clean, dirty = (
        small_model(codes),
        padded_batch(),
        padded_batch(padding=padding, frames=99),
    )
    expected = loss_and_gradient(model, clean, codes)
    torch.testing.assert_close(loss_and_gradient(model, dirty, codes), expected, rtol=0, atol=0)
    assert baselines(dirty, 5)["copy"].compute() == baselines(clean, 5)["copy"].compute()
    together = model.eval()(dirty["features"], dirty["length"]).embedding
    for row, length in enumerate(LENGTHS):
        alone = model(clean["features"][row : row + 1, :length]).embedding
        torch.testing.assert_close(together[row, :length], alone[0])


def test_a_batch_is_trimmed_to_its_longest_row():
    model, seen = small_model(), []
    model.rnn_layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    predict_ahead(model, padded_batch(frames=1500), 5, None)
    assert seen == [(6, 30, 8)]


@pytest.mark.parametrize("codes", [None, 12])
def test_rows_with_no_target_give_a_zero_gradient(codes):
    total, count, gradient = loss_and_gradient(small_model(codes), padded_batch([1, 5, 3]), codes)
    assert (total, count, gradient.abs().max()) == (0, 0, 0)


def test_dropout_follows_every_layer():
    features = padded_batch()["features"]
    embedding = small_model(dropout=0.5)(features).embedding
    assert (embedding == 0).float().mean().item() == pytest.approx(0.5**3, abs=0.02)


def test_the_quantiser_equals_torchs_straight_through_gumbel_softmax():
    quantizer, states = Quantizer(16, 12, 0.5), torch.randn(3, 50, 16)
    torch.manual_seed(1)
    theirs = quantizer.codebook_CxE(gumbel_softmax(quantizer.vq_logits(states), 0.5, hard=True))
    torch.manual_seed(1)
    ours, _ = quantizer(states, torch.empty(3, 50, 12).exponential_().neg().exp())
    torch.testing.assert_close(ours, theirs)
    ours, theirs = (
        torch.autograd.grad(output.square().sum(), list(quantizer.parameters()))
        for output in (ours, theirs)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert quantizer(states, torch.zeros(3, 50, 12))[0].isfinite().all()


def test_evaluation_takes_the_best_code_and_nothing_bypasses_it():
    model = small_model(12).eval()
    prediction, embedding, codes = model(padded_batch()["features"])
    quantizer = model.vq_layers[0]
    assert torch.equal(codes, quantizer.vq_logits(embedding).argmax(-1))
    torch.testing.assert_close(prediction, model.postnet(quantizer.codebook_CxE.weight.T[codes]))


@pytest.mark.parametrize("codes", [None, 12])
def test_bfloat16_stays_close(codes):
    model = small_model(codes)
    exact = loss_and_gradient(model, padded_batch(), codes)
    with torch.autocast("cpu", torch.bfloat16):
        total, _, gradient = loss_and_gradient(model, padded_batch(), codes)
    assert total.dtype == torch.float32
    assert total.item() == pytest.approx(exact[0].item(), rel=0.01)
    assert torch.cosine_similarity(gradient, exact[2], dim=0) > 0.95


def test_codes_are_counted_without_padding_and_summed_before_the_perplexity():
    first = CodebookUse(torch.tensor([[0, 0, 7], [1, 7, 7]]), torch.tensor([2, 1]), 8)
    second = CodebookUse(torch.tensor([[2, 7]]), torch.tensor([1]), 8)
    assert (first + second).compute() == pytest.approx({"used": 3, "size": 8, "perplexity": 2**1.5})


@pytest.mark.parametrize(("perplexity", "warned"), [(1.0, True), (7.9, True), (8.1, False)])
def test_a_collapsed_codebook_is_reported(caplog, perplexity, warned):
    use = {"used": 9, "size": 512, "perplexity": perplexity}
    Audio().after_evaluation(10, {"codebook": use})
    assert ("collapsed at step 10: 9 of 512" in caplog.text) == warned


@pytest.mark.parametrize("lengths", [LENGTHS, [7, 7], [1]])
def test_skipping_the_padding_gives_torchs_own_states_and_gradients(lengths):
    gru, length = small_model().rnn_layers[0].double(), torch.tensor(lengths)
    features = torch.randn(len(lengths), 30, 8, dtype=torch.float64, requires_grad=True)
    real = torch.arange(30) < length[:, None]
    outputs = gru(features, length=length)[0][real], torch.nn.GRU.forward(gru, features)[0][real]
    ours, torchs = (
        [output, *torch.autograd.grad(output.sin().sum(), [features, *gru.parameters()])]
        for output in outputs
    )
    torch.testing.assert_close(ours, torchs, atol=1e-12, rtol=0)
