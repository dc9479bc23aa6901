import zlib

import pytest
import torch
from torch.nn.functional import cross_entropy

from orchestra.workloads.genome import GenomeModel
from orchestra.workloads.genome.caduceus import Caduceus
from orchestra.workloads.genome.hyena import HyenaDNA
from tests.genome.helpers import IDS, MASK, PAD, dna, encode

SEQUENCE = torch.tensor(encode("GATTACACCGTTAGCA")).long()
COMPLEMENT = torch.tensor([0, 1, 2, 3, 4, 5, 6, 10, 9, 8, 7, 11, 12, 13, 14, 15])
KINDS = [
    {"architecture": "hyenadna"},
    {"architecture": "caduceus-ph"},
    {"architecture": "caduceus-ps"},
    {"architecture": "caduceus-ps", "fused_add_norm": False},
]


def build(max_length=1026, **settings):
    model = GenomeModel(**settings)
    return HyenaDNA(model, max_length) if model.architecture == "hyenadna" else Caduceus(model)


def released_name(name, architecture):
    if architecture == "hyenadna":
        return f"hyena.backbone.{name}"
    if architecture == "caduceus-ps":
        name = name.replace("word_embeddings.", "word_embeddings.embedding.")
        name = name.replace("mixer.", "mixer.submodule.")
    return f"caduceus.backbone.{name}"


def filled(max_length=1026, **settings):
    """A model whose weights follow from their names in the Hugging Face releases."""
    model = build(max_length, **{"width": 8, "filter_width": 8, "state_size": 4, **settings})
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            phase = zlib.crc32(released_name(name, settings["architecture"]).encode()) % 1000
            index = torch.arange(parameter.numel(), dtype=torch.float64)
            is_norm = name.endswith("weight") and ("norm" in name or "ln_f" in name)
            base = is_norm or name.endswith((".freq", ".D"))
            values = base + 0.4 * torch.sin(phase + 0.37 * index**2)
            parameter.data.copy_(values.view_as(parameter))
    return model


def size(model):
    return sum(one.numel() for one in model.parameters() if one.requires_grad)


def rows(count, length):
    return torch.tensor(encode(dna(count * length))).view(count, length)


def figures(model, logits, loss):
    loss.backward()
    gradient = model.embeddings.word_embeddings.weight.grad.norm()
    return [loss.item(), gradient.item(), *logits[[2, 14], 7:11].flatten().tolist()]


def known(text):
    return pytest.approx([float(number) for number in text.split()], abs=2e-5)


@pytest.mark.parametrize(
    ("architecture", "width", "layers", "parameters"),
    [
        ("hyenadna", 128, 2, 436_096),
        ("hyenadna", 256, 4, 3_277_568),
        ("hyenadna", 256, 8, 6_550_528),
        *(
            (architecture, *published)
            for architecture in ("caduceus-ps", "caduceus-ph")
            for published in [(118, 4, 470_702), (256, 4, 1_934_592), (256, 16, 7_725_312)]
        ),
    ],
)
def test_published_sizes(architecture, width, layers, parameters):
    assert size(build(architecture=architecture, width=width, layers=layers)) == parameters


# The loss, the norm of the embedding's gradient, and the logits of ACGT at positions 2 and 14,
# as the authors' code gives them.
HYENADNA_ANSWERS = {
    0.0: """3.079707 2.675061  1.649207 -1.465869 -1.375822 1.346536
            1.513739 -0.710157 -1.427792 0.928276""",
    0.05: """3.082906 2.617837  1.650946 -1.466349 -1.371962 1.346899
             1.507103 -0.726303 -1.455064 0.930243""",
}
CADUCEUS_ANSWERS = {
    ("caduceus-ph", True): """3.212570 3.622854  0.482015 -1.121012 0.085160 -0.348547
                              -0.030104 1.217855 1.194498 -1.504866""",
    ("caduceus-ps", True): """4.339276 5.101910  -2.985624 2.034178 0.845168 -2.218898
                              1.149823 -1.791636 0.613453 -0.750810""",
    ("caduceus-ps", False): """4.361875 4.722235  -0.760397 -1.690092 -0.252112 -1.508505
                               -1.852325 2.515822 1.860709 -0.695887""",
}


@pytest.mark.parametrize("shift", HYENADNA_ANSWERS)
def test_hyenadna_gives_the_known_answers(shift):
    model = filled(18, architecture="hyenadna", filter_shift=shift)
    logits = model(SEQUENCE[None, :-1])[0]
    assert size(model) == 2624
    loss = cross_entropy(logits, SEQUENCE[1:])
    assert figures(model, logits, loss) == known(HYENADNA_ANSWERS[shift])


@pytest.mark.parametrize(("architecture", "fused"), CADUCEUS_ANSWERS)
def test_caduceus_gives_the_known_answers(architecture, fused):
    model = filled(architecture=architecture, layers=3, fused_add_norm=fused)
    tokens = SEQUENCE.clone()
    tokens[[2, 7, 11]] = torch.tensor([MASK, MASK, IDS["C"]])
    logits = model(tokens[None])[0]
    assert size(model) == 3328
    loss = cross_entropy(logits[[2, 7, 11, 14]], SEQUENCE[[2, 7, 11, 14]])
    assert figures(model, logits, loss) == known(CADUCEUS_ANSWERS[architecture, fused])


@pytest.mark.parametrize("length", [2, 40, 97])
@torch.no_grad()
def test_a_base_changes_no_earlier_output_of_hyenadna(length):
    model = filled(length, architecture="hyenadna")
    tokens = rows(1, length).long()
    changed = torch.where(torch.eye(length, dtype=torch.bool), COMPLEMENT[tokens], tokens)
    moved = (model(changed) - model(tokens)).abs().amax(-1)
    assert moved.tril(-1).max() < 2e-5  # The FFT's rounding.
    assert moved.diagonal().min() > 1e-2


@torch.no_grad()
def test_hyenadna_takes_a_row_longer_than_its_filters_reach():
    model, tokens = filled(18, architecture="hyenadna", layers=1), rows(1, 60)
    found = model(tokens)
    torch.testing.assert_close(found[:, :18], model(tokens[:, :18]), atol=2e-5, rtol=0)
    # The long filter spans 18 positions, and the short one two more.
    torch.testing.assert_close(found[:, -1], model(tokens[:, -20:])[:, -1], atol=2e-5, rtol=0)
    assert (found[:, -1] - model(tokens[:, -17:])[:, -1]).abs().max() > 1e-3


@pytest.mark.parametrize("kind", KINDS[1:], ids=str)
@torch.no_grad()
def test_only_ps_is_reverse_complement_equivariant(kind):
    model = filled(**kind)
    tokens = torch.randint(12, (3, 75), generator=torch.Generator().manual_seed(0))
    turned = model(COMPLEMENT[tokens].flip(1)).flip(1)[..., COMPLEMENT]
    error = (turned - model(tokens)).abs().max()
    assert error < 1e-5 if kind["architecture"] == "caduceus-ps" else error > 0.1


@pytest.mark.parametrize("kind", KINDS, ids=str)
@torch.no_grad()
def test_padding_changes_no_real_output(kind):
    model = filled(**kind)
    tokens = rows(3, 80)
    lengths = [1, 37, 79]
    padded = tokens.masked_fill(torch.arange(80) >= torch.tensor(lengths)[:, None], PAD)
    for row, logits, length in zip(tokens, model(padded), lengths, strict=True):
        torch.testing.assert_close(logits[:length], model(row[None, :length])[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_activation_checkpointing_keeps_less_and_changes_nothing(kind):
    def run(recompute):
        model = filled(**kind, activation_checkpointing=recompute)
        kept = []
        hooks = (lambda saved: kept.append(saved.numel()) or saved, lambda saved: saved)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = model(rows(2, 200)).square().mean()
        loss.backward()
        return sum(kept), [one.grad for one in model.parameters() if one.requires_grad]

    (plain, expected), (checkpointed, gradients) = run(False), run(True)
    assert checkpointed < plain / 4
    torch.testing.assert_close(gradients, expected, atol=0, rtol=0)


@pytest.mark.parametrize("kind", KINDS[:3], ids=str)
def test_bf16_stays_near_fp32(kind):
    torch.manual_seed(0)
    model, tokens = build(**kind, width=16), rows(2, 50)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(tokens)
    logits.sum().backward()
    assert all(one.grad.isfinite().all() for one in model.parameters() if one.requires_grad)
    torch.testing.assert_close(logits.float(), model(tokens), atol=0.02, rtol=0)


def test_compilation_leaves_the_scan_alone():
    model, tokens = filled(architecture="caduceus-ps", layers=1), rows(2, 70)
    sizes = []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    torch.testing.assert_close(torch.compile(model, backend=backend)(tokens), model(tokens))
    assert 0 < max(sizes) < 70


def test_the_forms_for_the_compiler_give_the_same_logits_and_gradients():
    model = filled(architecture="hyenadna", layers=1, activation_checkpointing=True)
    trained = [one for one in model.parameters() if one.requires_grad]
    found, expected = (
        [logits, *torch.autograd.grad(logits.sin().mean(), trained)]
        for form in (torch.compile(model, backend="aot_eager", fullgraph=True), model)
        for logits in [form(rows(2, 70))]
    )
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
