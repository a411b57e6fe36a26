import copy
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import CASES, ROOT, TESTS, one, spawn
from onnx_cases import CONV
from torch import nn
from torch_cases import Call, ones

import flopcli


def test_results_have_the_json_fields(flops, conv_file):
    (printed,), result = flops(conv_file, "--json").results, one(Path(conv_file))
    assert {name: getattr(result, name) for name in printed} == printed


@pytest.mark.parametrize(
    ("imgsz", "sizes"),
    [
        (8, [[8, 8]]),
        ((8, 16), [[8, 16]]),
        ([8, (4, 6), "2x3"], [[8, 8], [4, 6], [2, 3]]),
        (range(8, 10), [[8, 8], [9, 9]]),
    ],
)
def test_forms_of_imgsz(imgsz, sizes):
    assert [result.imgsz for result in flopcli.count(nn.Conv2d(1, 1, 1), imgsz)] == sizes


@pytest.mark.parametrize("reads_values", [False, True])
def test_the_model_and_the_process_are_left_as_they_were(reads_values):
    def forward(module, x):
        module.calls.add_(1)
        module.cache = module.body(x)
        module.history.append(random.random() + float(torch.rand(1)))
        return module.cache.sum().item() if reads_values else module.cache

    model = Call(forward, body=nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32)), history=[])
    model.register_buffer("calls", torch.zeros(1))
    model.body[1].eval()
    state, attributes, weight = copy.deepcopy(model.state_dict()), set(vars(model.body[0])), model.body[0].weight
    generators = torch.get_rng_state(), random.getstate()
    assert [r.macs for r in flopcli.count(model, 8, backend=["trace", "torch", "thop"])][:2] == [36 * 32 * 27] * 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (model.training, model.body[1].training, model.history, hasattr(model, "cache")) == (True, False, [], False)
    assert model.body[0].weight is weight and weight.requires_grad and set(vars(model.body[0])) == attributes
    assert not model.body[0]._forward_hooks and torch.is_grad_enabled() and torch.backends.mha.get_fastpath_enabled()
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


def test_a_failing_size_raises_and_keeps_the_others():
    with pytest.raises(flopcli.CountError, match="cannot take 1x3x2x2") as raised:
        flopcli.count(nn.Conv2d(3, 1, 3), [2, 4])
    assert [result.macs for result in raised.value.results] == [4 * 27]


def test_inputs_that_are_not_one_image():
    assert one(nn.Conv1d(80, 4, 1), inputs="1x80x3000").macs == 3000 * 320
    assert one(nn.Linear(4, 2), inputs=torch.ones(3, 4)).macs == 3 * 8
    assert one(nn.Bilinear(2, 3, 1), inputs=["input2=1x3", "input1=1x2"]).macs == 6 + 3
    tokens = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    assert [result.macs for result in flopcli.count(tokens, seq_len=[5, 7])] == [5 * 8, 7 * 8]
    assert one((nn.Conv2d(3, 2, 1), ones((1, 3, 4, 4))), 10, batch=2).macs == 2 * 100 * 6


def test_own_code_by_file_and_by_module(flops):
    Path("parts.py").write_text("WIDTH = 4")
    Path("net.py").write_text(
        "import torch, parts\nprint('noise')\n"
        "def build(): return torch.nn.Linear(parts.WIDTH, 2), {'input': torch.ones(3, parts.WIDTH)}"
    )
    assert [result["macs"] for result in flops("net.py:build", "net:build", "--json").results] == [24, 24]
    Path("parts.py").write_text("WIDTH = 5")
    assert one("net.py:build").macs == 30
    assert "Did you mean 'build'" in flops("net.py:biuld").err
    assert not Path("__pycache__").exists()


def test_the_documented_plug_in(tmp_path, mystery_file):
    source = TESTS / "plugin"
    page = (ROOT / "docs" / "backends.md").read_text()
    assert all((source / name).read_text() in page for name in ("pyproject.toml", "flops_two_n.py"))
    subprocess.run(["cp", "-r", source, "plugin"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--no-deps"]
    subprocess.run([*pip, "--target", "site", "./plugin"], check=True)
    broken = tmp_path / "site" / "broken-1.0.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (broken / "entry_points.txt").write_text("[flopcli.backends]\nbroken = no_such_module:count\n")
    site = {"PYTHONPATH": str(tmp_path / "site")}

    outcome = spawn(f"{CASES}:conv", "--backend", "broken,two-n,trace", "--json", **site)
    assert [(r["backend"], r["macs"]) for r in outcome.results] == [("two-n", 128 * 64 * 9), ("trace", 471_859_200)]
    assert (outcome.code, "broken backend did not load" in outcome.err) == (1, True)
    listed = spawn("list", "backends", **site)
    assert (listed.code, "two-n" in listed.out, "does not load" in listed.out) == (0, True, True)
    assert spawn(mystery_file, "--json", **site).results[0]["macs"] == CONV + 3 * 4 * 14 * 14
