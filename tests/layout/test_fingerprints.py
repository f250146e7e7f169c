"""Fingerprints keep their values, take few operations on an accelerator, and leave out what they cannot read."""

import contextlib
import io
import json
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import distclip
from distclip._cli.main import main
from distclip._diagnose.watch import processes
from distclip._diagnose.watch.journal import Settings
from distclip._history.folder import launches_in
from distclip._layout import fingerprints
from distclip._layout.rows import Row
from distclip._layout.sharding import Axis, Cut
from ranks import run


def cut(dim, position=0, stripes=1):
    return Cut(Axis("shards", frozenset({0, 1}), 2, position), dim, stripes)


def row_of(shape):
    return Row(torch.empty(shape, device="meta"))


def wave(shape):
    return torch.arange(math.prod(shape), dtype=torch.float64).sin().view(shape)


# What release 0.4.0 gives for `wave((6, 4096))`: the square, and the first two projections.
RELEASED = (12287.959562373155, 53.19563718567791, -10.044598048994898)


@pytest.mark.parametrize("chunk", [100, 5000, 2**21])
@pytest.mark.parametrize(("dim", "stripes"), [(0, 1), (1, 1), (1, 16)])
def test_the_values_are_those_of_released_records_for_any_shards_and_chunks(monkeypatch, device, chunk, dim, stripes):
    monkeypatch.setattr(fingerprints, "_chunk_size", lambda local: chunk)
    full = wave((6, 4096)).to(device)
    parts = []
    for position in range(2):
        shard = torch.cat([stripe.chunk(2, dim)[position] for stripe in full.chunk(stripes, dim)], dim)
        parts.append(fingerprints.fingerprint(shard, row_of(full.shape), [cut(dim, position, stripes)]))
    found = fingerprints.joined(parts)
    assert (found.square, *found.projections[:2]) == pytest.approx(RELEASED, rel=1e-10)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0
        self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += 1
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


def operations_for(shape, stripes=1):
    """The meta device stands for an accelerator. It has no values, so the last copy to the host is left out."""
    shard = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    row = row_of((2 * shape[0], *shape[1:]))
    with Operations() as operations:
        fingerprints._sums(shard, row, [cut(0, 1, stripes)], finite=True)
    return operations


@pytest.mark.parametrize("stripes", [1, 64])
@pytest.mark.parametrize("shape", [(2**21,), (512, 4096), (576, 4096), (64, 64, 32, 17)])
def test_a_shard_of_two_million_elements_takes_few_operations_on_an_accelerator(shape, stripes):
    assert operations_for(shape, stripes).count < 300


@pytest.mark.parametrize("shape", [(2**25,), (2, 2**24), (8192, 4096)])
def test_no_temporary_on_an_accelerator_grows_with_the_shard(shape):
    assert operations_for(shape).largest <= 16 * 2**20


class Packed(torch.Tensor):
    """Like torchao's NF4, it can be used as a whole and not in slices."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("__getitem__", "narrow", "flatten"):
            raise NotImplementedError(f"{function.__name__} of a packed tensor")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result.as_subclass(cls) if function.__name__ in ("detach", "reshape") else result


def quantised():
    """Its parameters are packed and frozen, plain and frozen, plain, and packed."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    for layer in (model[0], model[2]):
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Packed))
    model[0].requires_grad_(False)
    return model


def _train_watched(folder, thawed_at):
    watcher = processes.watch(Settings(str(folder), by_rank=True, launch="packed", script="packed.py"))
    model = quantised()
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    for step in range(3):
        model[0].bias.requires_grad_(step >= thawed_at)
        optimizer.zero_grad()
        wrapped(torch.randn(4, 8)).square().sum().backward()
        if step >= thawed_at:
            dist.all_reduce(model[0].bias.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    watcher.finish(is_the_launcher=True)


@pytest.mark.parametrize("thawed_at", [1, 3])
def test_run_verifies_packed_weights_and_reads_frozen_ones_only_once_they_train(tmp_path, thawed_at):
    run(2, _train_watched, tmp_path, thawed_at)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["report", str(tmp_path), "--json"])
    assert json.loads(output.getvalue())["verdict"] == "verified", output.getvalue()
    (record,) = launches_in(tmp_path)[-1].records()
    file = record.files[0]
    found = {column.name: file.fingerprints(index) for index, column in enumerate(file.columns)}
    assert found["0.weight"] is None and (found["0.bias"] is None) == (thawed_at == 3)
    assert found["1.weight"].weight.norm > 0
    assert found["2.weight"].weight.norm == 0 and found["2.weight"].grad.norm > 0


def test_an_audit_gives_the_true_norm_beside_packed_weights_and_refuses_packed_gradients():
    model = quantised()
    model(torch.randn(4, 8)).square().sum().backward()
    expected = math.hypot(model[1].weight.grad.norm().item(), model[2].weight.grad.norm().item())
    result = distclip.audit(model)
    assert result.ok and result.true_norm == pytest.approx(expected)

    model[1].weight.grad = model[1].weight.grad.as_subclass(Packed)
    with pytest.raises(TypeError, match="in slices, which a Packed does not allow"):
        distclip.audit(model)
