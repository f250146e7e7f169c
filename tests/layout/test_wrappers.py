"""Real DDP, FSDP1 and FSDP2 models against the same model in one process."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy, ShardingStrategy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import distclip
from models import FSDP1, WRAPPERS, batch, everyones_batch, fsdp1, fsdp2, loss, mesh, mlp, weights, wrapped
from oracle import agc, norm_of, whole
from ranks import device, run

pytestmark = pytest.mark.slow


def reference_agc(params, unitwise):
    for param in params:
        param.grad.copy_(agc(param.detach(), param.grad, 0.05, unitwise))


CLIPS = {
    "norm": (lambda model: distclip.clip_grad_norm_(model, 0.3), lambda params: nn.utils.clip_grad_norm_(params, 0.3)),
    "value": (
        lambda model: distclip.clip_grad_value_(model, 0.05),
        lambda params: nn.utils.clip_grad_value_(params, 0.05),
    ),
    "agc": (lambda model: distclip.clip_grad_agc_(model, 0.05), lambda params: reference_agc(params, False)),
    "unit-agc": (lambda m: distclip.clip_grad_agc_(m, 0.05, unitwise=True), lambda params: reference_agc(params, True)),
}


def train(model, clip, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for inputs in batches:
        optimizer.zero_grad()
        loss(model, inputs).backward()
        clip(model)
        optimizer.step()
    return weights(model)


def _twenty_steps(wrapper):
    mine = [batch(step, dist.get_rank()) for step in range(20)]
    unclipped = train(wrapped(wrapper), lambda model: None, mine)
    for ours, reference in CLIPS.values():
        expected = train(
            mlp().to(device()), lambda model: reference(model.parameters()), map(everyones_batch, range(20))
        )
        torch.testing.assert_close(train(wrapped(wrapper), ours, mine), expected, rtol=1e-4, atol=1e-5)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(unclipped, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "wrapper", [pytest.param(name, marks=pytest.mark.long) if name == "hsdp" else name for name in WRAPPERS]
)
def test_training_ends_with_the_weights_of_one_process(wrapper, backend):
    run(4 if wrapper == "hsdp" else 2, _twenty_steps, wrapper, backend=backend)


def assert_one_step(wrap, build=mlp, clips=CLIPS, tolerance=1e-5):
    for name in clips:
        ours, reference = CLIPS[name]
        twin = build().to(device())
        model = wrap(copy.deepcopy(twin))

        def measure_and_clip(model):
            loss(twin, batch(0, 0)).backward()
            expected = {name: param.grad.norm() for name, param in twin.named_parameters()}
            close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
            torch.testing.assert_close(distclip.named_grad_norms(model), expected, **close)
            torch.testing.assert_close(
                distclip.total_grad_norm(model), torch.stack([*expected.values()]).norm(), **close
            )
            ours(model)

        found = train(model, measure_and_clip, [batch(0, 0)])
        expected = train(twin, lambda twin: reference(twin.parameters()), [batch(0, 0)])
        torch.testing.assert_close(found, expected, rtol=tolerance / 10, atol=tolerance / 10)


def _fsdp1_strategy(strategy):
    for orig, nested in itertools.product([False, True], repeat=2):
        assert_one_step(lambda model: fsdp1(model, strategy, nested, use_orig_params=orig), clips=["norm", "unit-agc"])


@pytest.mark.parametrize("strategy", [strategy.name for strategy in ShardingStrategy])
def test_fsdp1_strategies(strategy, backend):
    run(4, _fsdp1_strategy, strategy, backend=backend)


def tied_and_transposed():
    model = mlp()
    model[0].weight = nn.Parameter(model[0].weight.detach().t().contiguous().t())
    model.insert(3, nn.Linear(7, 7)).insert(4, nn.Linear(7, 7))
    model[4].weight = model[3].weight
    return model


def checkpointed(model):
    model[2] = checkpoint_wrapper(model[2])
    return model


def _fsdp1_variants(orig):
    if not torch.cuda.is_available():  # FSDP1's offload pins memory and waits for a stream, which take a GPU.
        torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
        torch.cpu.Stream.synchronize = lambda stream: None

    def wrap(model, **options):
        return fsdp1(model, use_orig_params=orig, **options)

    assert_one_step(lambda model: wrap(model, ignored_states=[model[3]]))
    assert_one_step(lambda model: wrap(checkpointed(model)))
    assert_one_step(lambda model: wrap(model, nested=False), tied_and_transposed)
    assert_one_step(lambda model: wrap(model, cpu_offload=CPUOffload(offload_params=True)))
    assert_one_step(lambda model: wrap(model, mixed_precision=MixedPrecision(torch.bfloat16)), tolerance=0.05)
    model = wrap(mlp(), strategy="SHARD_GRAD_OP")
    loss(model, batch(0, 0)).backward()
    norm = distclip.total_grad_norm(model)
    loss(model, batch(1, 0))  # A forward pass leaves views of the whole parameters in the modules.
    assert distclip.total_grad_norm(model) == norm
    if orig:
        assert_one_step(lambda model: torch.compile(wrap(model), backend="eager"), clips=["unit-agc"])


@pytest.mark.long
@pytest.mark.parametrize("orig", [False, True])
def test_fsdp1_with_ignored_tied_offloaded_checkpointed_and_compiled_parts(orig, backend):
    run(3, _fsdp1_variants, orig, backend=backend)


def _fsdp1_exclude_and_errors(orig):
    model, twin = fsdp1(mlp(), nested=False, use_orig_params=orig), mlp().to(device())
    found = train(model, lambda model: distclip.clip_grad_agc_(model, 0.05, exclude=model[2]), [batch(0, 0)])
    kept = [*twin[0].parameters(), *twin[3:].parameters()]
    torch.testing.assert_close(found, train(twin, lambda _: reference_agc(kept, False), [batch(0, 0)]))

    for bare in (list(model.parameters()), model.module, model[2]):
        for function in (distclip.clip_grad_norm_, distclip.clip_grad_value_, distclip.clip_grad_agc_):
            with pytest.raises(ValueError, match="pass the module that FullyShardedDataParallel returned"):
                function(bare, 1)
    norm = distclip.total_grad_norm([*model.parameters(), model])
    distclip.clip_grads_with_norm_(model.parameters(), 0.01, norm)
    assert distclip.total_grad_norm(model).item() == pytest.approx(0.01, rel=1e-4)

    model.zero_grad()
    with model.no_sync():
        loss(model, batch(0, 0)).backward()
    with pytest.raises(RuntimeError, match="no_sync"):
        distclip.clip_grad_norm_(model, 1)


@pytest.mark.parametrize("orig", [False, True])
def test_fsdp1_exclude_and_misuse(orig, backend):
    run(2, _fsdp1_exclude_and_errors, orig, backend=backend)


def _fsdp1_over_dtensors():
    grid = mesh(dp=2, tp=2)
    model = parallelize_module(nn.Sequential(nn.Linear(4, 4)).to(device()), grid["tp"], {"0": ColwiseParallel()})
    model = FSDP1(model, device_mesh=grid["dp"], device_id=device(), use_orig_params=True)
    with pytest.raises(ValueError, match="FSDP1 over DTensors"):
        distclip.clip_grad_norm_(model, 1)


def test_fsdp1_over_dtensors_is_refused(backend):
    run(4, _fsdp1_over_dtensors, backend=backend)


def _fsdp1_stages():
    grid, twin = mesh(pp=2, dp=2), mlp().to(device())
    loss(twin, batch(0, 0)).backward()
    stage = grid["pp"].get_local_rank()
    model = fsdp1(mlp(), process_group=grid["dp"].get_group()) if stage else fsdp2(mlp(), grid["dp"])
    ((1 + stage) * loss(model, batch(0, 0))).backward()
    norm = distclip.total_grad_norm(model, topology=distclip.Topology(pipeline=grid["pp"]))
    assert norm.item() == pytest.approx(5**0.5 * norm_of(param.grad for param in twin.parameters()), rel=1e-5)


def test_pipeline_stages_may_have_different_wrappers(backend):
    run(4, _fsdp1_stages, backend=backend)


def _fsdp1_over_slices_and_experts(orig):
    grid = mesh(tp=2, dp=2)
    place = grid["tp"].get_local_rank()
    for dim, unitwise in itertools.product([0, 1, None], [False, True]):
        torch.manual_seed(0)  # Layers of different sizes have moved the ranks apart.
        value, grad = torch.randn(2, 7, 5, device=device())
        value_here, grad_here = (tensor.tensor_split([3], dim or 0)[place] for tensor in (value, grad))
        layer = nn.Linear(*reversed(value_here.shape), bias=False)
        layer.weight = nn.Parameter(value_here.clone())
        model = fsdp1(layer, nested=False, use_orig_params=orig, process_group=grid["dp"].get_group())
        (model(torch.eye(value_here.shape[1], device=device())) * grad_here.t()).sum().backward()

        topology = distclip.Topology(splits=[distclip.Split(model, grid["tp"], dim)])
        torch.testing.assert_close(distclip.total_grad_norm(model, topology=topology), grad.norm())
        distclip.clip_grad_agc_(model, 0.5, unitwise=unitwise, topology=topology)
        torch.optim.SGD(model.parameters(), 1).step()
        if dim is None:
            expected = agc(value_here, grad_here, 0.5, unitwise)
        else:
            expected = agc(value, grad, 0.5, unitwise).tensor_split([3], dim)[place]
        torch.testing.assert_close(weights(model), [(value_here - expected.float()).cpu()])


@pytest.mark.parametrize("orig", [False, True])
def test_splits_stack_on_fsdp1(orig, backend):
    run(4, _fsdp1_over_slices_and_experts, orig, backend=backend)


def evaluate(model):
    with torch.no_grad():
        loss(model, batch(1, 0))


def _fsdp2_variants():
    assert_one_step(lambda model: fsdp2(model, offload_policy=CPUOffloadPolicy(pin_memory=False)))
    assert_one_step(lambda model: fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), tolerance=0.05)
    assert_one_step(lambda model: fsdp2(checkpointed(model)))


def test_fsdp2_with_offload_mixed_precision_and_checkpointing(backend):
    run(3, _fsdp2_variants, backend=backend)


def _fsdp2_unsharded():
    for how, as_module in itertools.product(["evaluation", "no reshard", "smaller mesh"], [True, False]):
        twin = mlp().to(device())
        model = fsdp2(mlp(), reshard_after_forward=2 if how == "smaller mesh" else False)
        model.set_reshard_after_backward(how != "no reshard")
        sharded = list(model.parameters())
        for module in (model, twin):
            loss(module, batch(0, 0)).backward()
        if how != "no reshard":
            evaluate(model)
        assert model[2].weight is not sharded[2] and isinstance(sharded[2], DTensor)

        assert list(distclip.named_grad_norms(model)) == [name for name, _ in twin.named_parameters()]
        norm = distclip.clip_grad_norm_(model if as_module else model.parameters(), 0.3)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(twin.parameters(), 0.3))
        distclip.clip_grad_agc_(model, 0.05, exclude=model[4].parameters())
        reference_agc(twin[:4].parameters(), False)
        torch.testing.assert_close([whole(p.grad) for p in sharded], [p.grad for p in twin.parameters()])


def test_an_fsdp2_module_may_be_unsharded_at_the_call(backend):
    run(4, _fsdp2_unsharded, backend=backend)


def _clipper_made_before_sharding():
    model = mlp().to(device())
    by_module, by_parameters = (distclip.Clipper(given, distclip.Norm(1)) for given in (model, model.parameters()))
    loss(fsdp2(model), batch(0, 0)).backward()
    assert by_module.clip().total_norm > 1
    with pytest.warns(UserWarning, match="fully_shard replaces"):
        by_parameters.clip()


def test_a_clipper_follows_its_module_and_warns_about_replaced_parameters(backend):
    run(2, _clipper_made_before_sharding, backend=backend)


def _ddp_names():
    model = wrapped("ddp")
    loss(model, batch(0, dist.get_rank())).backward()
    return list(distclip.named_grad_norms(model))


def test_ddps_prefix_is_not_in_the_names(backend):
    assert run(2, _ddp_names, backend=backend)[0] == [name for name, _ in mlp().named_parameters()]
