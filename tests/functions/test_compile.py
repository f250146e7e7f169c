"""The calls under torch.compile."""

import importlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import distclip
from distclip import Clipper, Norm
from marks import torch_at_least
from models import backpropagated, batch, fsdp2, loss, mlp, wrapped
from oracle import whole
from own_rules import Damp
from ranks import device, on_ranks, run

pytestmark = pytest.mark.long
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
def test_compiled_steps_advance_a_rules_state(fresh_compiler):
    importlib.import_module("torch.distributed.tensor.parallel.ddp")  # From then on, eager calls look for its views.
    model = backpropagated()
    clipper = Clipper(model, distclip.Chain(distclip.ZClip(), Damp()))
    compiled = torch.compile(clipper.clip, fullgraph=True, backend="aot_eager")
    clipper.clip(), compiled(), compiled()
    assert [clipper.state_dict()["state"][key] for key in ("0/count", "1/calls")] == [3, 3]


@torch_at_least("2.13", "its compiler cannot trace the package")
def test_a_tensor_limit_and_a_clipper_may_be_compiled_too(fresh_compiler):
    model, limit = mlp(), torch.tensor(0.5)
    loss(model, batch(0, 0)).backward()
    torch.compile(lambda: distclip.clip_grad_norm_(model, limit), fullgraph=True, backend="eager")()
    clipper = Clipper(model, Norm(0.1))
    assert torch.compile(lambda: clipper.clip().total_norm, backend="eager")().item() == pytest.approx(0.5)
    assert distclip.total_grad_norm(model).item() == pytest.approx(0.1, rel=1e-5)


@torch_at_least("2.13", "its compiler cannot trace the package")
@on_ranks(2)
def test_a_compiled_call_refuses_an_unsharded_fsdp2_module_and_fsdp1(backend):
    unsharded, flat = wrapped("fsdp2"), wrapped("fsdp1_orig_params")
    for model in (unsharded, flat):
        loss(model, batch(0, 0)).backward()
    unsharded[0].unshard()
    for model, message in [(unsharded, "call its reshard"), (flat, "FSDP1's shards cannot be traced")]:
        torch.compiler.reset()
        with pytest.raises(Exception, match=message):
            torch.compile(lambda: distclip.clip_grad_norm_(model, 0.3), fullgraph=True, backend="eager")()
