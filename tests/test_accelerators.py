"""What accelerators need: no read on the host, the foreach kernels, torch.compile and profiler ranges."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # older releases have no meta collectives without it
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp import GradScaler
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import distclip
import random_layouts
from conftest import needs_gpu, torch_at_least
from distclip import AGC, AutoClip, Clipper, Norm, Value, ZClip, _compat
from distclip._kernels import apply, exact, measure
from distclip._reduce.exchange import message_device_type
from layouts import LAYOUTS
from models import batch, fsdp2, loss, mlp, wrapped
from oracle import whole
from ranks import device, run


def every_call(model, **options):
    """Each public way to clip or measure, ready to be called again and again."""
    rules = [Norm(0.1), Value(0.1), AGC(0.1), AGC(0.1, unitwise=True), AutoClip(window=5), ZClip()]
    return [
        *[lambda order=order: distclip.clip_grad_norm_(model, 0.1, order, **options) for order in (1, 2, 3, math.inf)],
        lambda: distclip.clip_grad_norm_(model, 0.1, precise=True, **options),
        lambda: distclip.clip_grad_value_(model, 0.1, **options),
        lambda: distclip.clip_grad_agc_(model, 0.1, **options),
        lambda: distclip.clip_grad_agc_(model, 0.1, unitwise=True, **options),
        lambda: distclip.clip_grads_with_norm_(model, 0.1, distclip.total_grad_norm(model, **options)),
        lambda: distclip.named_grad_norms(model, **options),
        *[Clipper(model, rule, **options).clip for rule in rules],
    ]


def _without_values(kind, sharded):
    on, options = None, {}
    if sharded:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
        grid = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
        on, options = grid["dp", "tp"], {"topology": distclip.Topology(pipeline=grid["pp"])}
    with FakeTensorMode() if kind == "fake" else nullcontext():

        def tensor(dtype):
            part = torch.empty(6, 4, dtype=dtype, device="meta" if kind == "meta" else "cpu")
            return DTensor.from_local(part, on, [Shard(0), Shard(1)]) if sharded else part

        params = [nn.Parameter(tensor(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
        for param in params:
            param.grad = tensor(param.dtype)
        for call in every_call(nn.ParameterList(params), **options) * 2:
            call()
        with pytest.raises(RuntimeError):  # The calls above would have failed like this one, had they read a value.
            distclip.clip_grad_norm_(params, 1, error_if_nonfinite=True, **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_no_value_is_read_on_the_host(kind, sharded):
    run(1, _without_values, kind, sharded)


class Fused(torch.optim.SGD):
    """Records the flag that a fused kernel would get. Meta tensors have no fused kernels."""

    def step(self):
        self.flags.append(self.found_inf)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_fused_optimizer_with_state_steps_without_a_read(scaled):
    param = nn.Parameter(torch.empty(3, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer, clipper = Fused([param], momentum=0.9, fused=True), Clipper(param, ZClip())
    optimizer.flags, scaler = [], GradScaler("meta", enabled=scaled)
    scaler.update = lambda: None  # torch has no meta kernel for it.
    with pytest.raises(RuntimeError, match="meta"):
        clipper.step(optimizer, scaler)
    optimizer.state[param]["momentum_buffer"] = torch.empty_like(param)
    clipper.step(optimizer, scaler)
    assert len(optimizer.flags) == 1 and not hasattr(optimizer, "found_inf")


def _without_syncs(wrapper):
    model, scaler = wrapped(wrapper), GradScaler("cuda", init_scale=4)
    optimizer, clipper = torch.optim.AdamW(model.parameters(), fused=True), Clipper(model, ZClip())
    calls = [*every_call(model), lambda: clipper.step(optimizer, scaler)]
    for mode in ("default", "error"):  # The first step creates the optimizer's state.
        scaler.scale(loss(model, batch(0, 0))).backward()
        torch.cuda.set_sync_debug_mode(mode)
        for call in calls:
            call()
    with pytest.raises(RuntimeError, match="synchroniz"):
        distclip.total_grad_norm(model).item()


@needs_gpu
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2"])
def test_cuda_sees_no_synchronisation(wrapper, world):
    run(world, _without_syncs, wrapper, backend="nccl")


def _accelerator_kernels():
    for module in (apply, exact, measure):
        module.on_host = lambda tensor: False
    random_layouts.check_seeds(range(100, 112))
    for rule in (Norm(0.1), Value(0.1), AGC(0.1), AGC(0.1, unitwise=True)):
        model = LAYOUTS["fsdp_with_empty_shards_and_plain_tensors"]()
        model.params[3].grad[0, 0] = math.nan
        before = model.snapshot()
        assert not Clipper(model.params, rule).clip().finite
        model.assert_unchanged(before)


def test_the_accelerators_kernels_match_the_oracle_when_run_on_cpu():
    run(4, _accelerator_kernels)


@pytest.mark.parametrize(
    ("config", "mesh_device", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", None, "cuda"),
        ("cpu:gloo,cuda:nccl", None, "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", None, "cpu"),
    ],
)
def test_a_message_goes_to_a_device_that_its_backend_serves(config, mesh_device, expected, monkeypatch):
    monkeypatch.setattr("distclip._compat.group_named", lambda name: name)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert message_device_type("0", mesh_device) == expected


CALLS = {
    "norm": lambda given, model: distclip.clip_grad_norm_(given, 0.3),
    "value": lambda given, model: distclip.clip_grad_value_(given, 0.05),
    "agc": lambda given, model: distclip.clip_grad_agc_(given, 0.05),
    "unit-agc": lambda given, model: distclip.clip_grad_agc_(given, 0.05, unitwise=True, exclude=[model[2]]),
}


def _compiled(sharded, compiler):
    for index, call in enumerate(CALLS.values() if compiler != "inductor" else [CALLS["norm"]]):
        model, twin = (fsdp2(mlp()) if sharded else mlp()).to(device()), mlp().to(device())
        counter = CompileCounterWithBackend(compiler)
        torch.compiler.reset()
        compiled = torch.compile(
            lambda: call(model if index % 2 else model.parameters(), model), fullgraph=True, backend=counter
        )
        for step in range(3):
            for module in (model, twin):
                module.zero_grad()
                loss(module, batch(step, 0)).backward()
            torch.testing.assert_close(compiled(), call(twin, twin))
            torch.testing.assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in twin.parameters()])
        assert counter.frame_count == 1


@torch_at_least("2.13", "its compiler cannot trace the package")
@pytest.mark.parametrize(("sharded", "compiler"), [(False, "aot_eager"), (True, "aot_eager"), (True, "inductor")])
def test_the_functions_compile_to_one_graph_once(sharded, compiler, backend):
    run(2 if sharded else 1, _compiled, sharded, compiler, backend=backend, seconds=400, group_seconds=400)


@torch_at_least("2.13", "its compiler cannot trace the package")
def test_a_tensor_limit_and_a_clipper_may_be_compiled_too():
    model, limit = mlp(), torch.tensor(0.5)
    loss(model, batch(0, 0)).backward()
    torch.compile(lambda: distclip.clip_grad_norm_(model, limit), fullgraph=True, backend="eager")()
    clipper = Clipper(model, Norm(0.1))
    assert torch.compile(lambda: clipper.clip().total_norm, backend="eager")().item() == pytest.approx(0.5)
    assert distclip.total_grad_norm(model).item() == pytest.approx(0.1, rel=1e-5)


def test_the_float16_kernel_of_accelerators_keeps_a_small_factor(device):
    grads = [torch.full(shape, 60_000.0, dtype=torch.float16, device=device) for shape in [(), (70, 3)]]
    _compat.unscale_kernel_(grads, torch.tensor(1e-8, device=device))
    assert [grad.max().item() for grad in grads] == pytest.approx([6e-4] * 2, rel=1e-3)


def _ranges():
    model = wrapped("fsdp2")
    loss(model, batch(0, 0)).backward()
    for call in (
        lambda: distclip.clip_grad_norm_(model, 1),
        lambda: distclip.clip_grad_agc_(model, 1),
        Clipper(model, ZClip()).clip,
    ):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            call()
        names = [event.name for event in trace.events() if event.name.startswith("distclip::")]
        assert names == ["distclip::measure", "distclip::reduce", "distclip::apply"]


def test_the_phases_show_in_a_profiler_trace(backend):
    run(2, _ranges, backend=backend)
