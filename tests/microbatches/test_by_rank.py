"""A spike that is planted in a known step, layer and rank is found, under each wrapper."""

import contextlib
import copy
import functools
import gc
import io
import math
import os
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

from distclip import AGC, Clipper, Norm, Topology, Value
from layouts import LAYOUTS
from marks import gloo_pipelines, torch_at_least
from messages import collectives
from models import WRAPPERS, TiedNet, batch, fsdp1, fsdp2, loss, mesh, mlp, overflow, wrapped
from oracle import local, norm_of
from ranks import device, gathered, on_ranks

STEP, RANK = 1, 1


class Net(TiedNet):
    """A batch that is large spikes the gradient of `0.weight`."""

    def __init__(self):
        super().__init__()
        self[0].weight.data *= 1e-4
        self[2][0].bias.requires_grad_(False)


def _loss(model, step, rank, part, on="cpu"):
    inputs = batch(2 * step + part, rank) * (300 if (step, rank) == (STEP, RANK) else 1)
    return model(inputs.to(on)).float().mean()


@functools.cache
def _alone(step, rank, part):
    model = Net()
    _loss(model, step, rank, part).backward()
    return {name: torch.zeros(1) if param.grad is None else param.grad for name, param in model.named_parameters()}


def _train(model, clipper, parts):
    scaler, optimizer = (
        GradScaler(device().type, init_scale=64, growth_interval=1),
        torch.optim.SGD(model.parameters(), 0),
    )
    for step in range(3):
        optimizer.zero_grad()
        for part in range(parts):
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(part == parts - 1)
            with model.no_sync() if part < parts - 1 and hasattr(model, "no_sync") else contextlib.nullcontext():
                scaler.scale(_loss(model, step, dist.get_rank(), part, device())).backward()
        clipper.step(optimizer, scaler)
    return [local(param.grad) for param in model.parameters() if param.grad is not None]


def _finds_the_spike(wrap, parts=1, reentrant=None, early=False, rel=1e-4, compare=False):
    model, world = Net().to(device()), range(dist.get_world_size())
    model.reentrant = reentrant
    model = model if early else wrap(model)
    clipper = Clipper(model, Norm(10), history=5, by_rank=True)
    grads, history = _train(wrap(model) if early else model, clipper, parts), clipper.history
    for step in range(3):
        passes = [[_alone(step, rank, part) for part in range(parts)] for rank in world]
        own = [norm_of([grad for each in mine for grad in each.values()]) for mine in passes]
        means = {name: sum(each[name] for mine in passes for each in mine) / len(world) for name in passes[0][0]}
        assert history.by_rank(step) == pytest.approx(own, rel=rel)
        assert history.norms(step) == pytest.approx({name: norm_of([grad]) for name, grad in means.items()}, rel=rel)
    head, layer, *_, ranks = history.explain(by_rank=True).splitlines()
    assert (
        head.startswith(f"Step {STEP}:")
        and layer.startswith("  0.weight")
        and history.by_rank() == history.by_rank(STEP)
    )
    assert f"rank {RANK} computed" in ranks and ranks.count("rank") == 1 and "None" not in ranks
    if compare:
        twin = wrap(Net().to(device()))
        torch.testing.assert_close(grads, _train(twin, Clipper(twin, Norm(10)), parts), rtol=0, atol=0)
    return history


def _ddp(model):
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    model.register_comm_hook(None, allreduce_hook)
    return model


def _fsdp1(model, orig=True, **options):
    if not orig:  # Its flat parameters cannot be frozen in part.
        options["ignored_states"] = [model[2][0].bias]
    model[0] = fsdp1(model[0], nested=False, use_orig_params=orig)
    return fsdp1(model, nested=False, use_orig_params=orig, **options)


WRAPS = {"ddp": _ddp, "fsdp1": functools.partial(_fsdp1, orig=False), "fsdp1_orig_params": _fsdp1, "fsdp2": fsdp2}


@pytest.mark.parametrize("wrapper", WRAPS)
@on_ranks(2)
def test_the_spike_is_found_with_accumulation_a_scaler_ties_and_checkpointing(wrapper, backend):
    _finds_the_spike(WRAPS[wrapper], parts=2, compare=True)
    for reentrant in (False, True):
        _finds_the_spike(WRAPS[wrapper], reentrant=reentrant)


@on_ranks(2)
def test_the_spike_is_found_in_mixed_precision_and_by_a_clipper_made_before_sharding(backend):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    _finds_the_spike(functools.partial(fsdp2, mp_policy=policy), early=True, rel=0.05)
    precision = MixedPrecision(torch.bfloat16, torch.float32)
    _finds_the_spike(lambda net: fsdp1(net, nested=False, use_orig_params=True, mixed_precision=precision), rel=0.05)


@pytest.mark.slow
@on_ranks(4)
def test_the_spike_is_found_under_hsdp(backend):
    _finds_the_spike(functools.partial(_fsdp1, strategy="HYBRID_SHARD"))
    history = _finds_the_spike(WRAPPERS["hsdp"][0], parts=2)
    group = mesh(replica=2, shard=2).get_group("replica")
    assert history.by_rank(group=group) == history.by_rank()[dist.get_rank() % 2 :: 2]
    assert history.explain(0, by_rank=True).endswith("None stands out.")


@pytest.mark.slow
@torch_at_least("2.13", "its compiler cannot trace the package")
@on_ranks(2)
def test_the_spike_is_found_in_compiled_blocks(backend):
    def compiled(model):
        model[2].compile(backend="aot_eager")
        return fsdp2(model)

    _finds_the_spike(compiled, early=True)
    _finds_the_spike(lambda net: DistributedDataParallel(torch.compile(net, fullgraph=True, backend="eager")))


@gloo_pipelines
@on_ranks(2)
def test_a_stage_sees_its_own_parameters_and_the_whole_norm(backend):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    part = mlp()[:2] if rank == 0 else mlp()[2:]
    part.to(device())
    clipper = Clipper(part, Norm(1), topology=Topology(pipeline=dist.group.WORLD), history=3, by_rank=True)
    stage = PipelineStage(part, rank, 2, device())
    schedule = ScheduleGPipe(stage, 2, lambda output, target: (output * target).sum(), scale_grads=False)
    for step in range(3):
        twin, inputs, target = mlp(), batch(step, 0), torch.full((4, 1), 100.0 if step == STEP else 1.0)
        halves = [
            torch.autograd.grad((twin(half) * target[:2]).sum(), [*twin.parameters()]) for half in inputs.chunk(2)
        ]
        norms = {name: norm_of([a + b]) for (name, _), a, b in zip(twin.named_parameters(), *halves, strict=True)}
        part.zero_grad()
        schedule.step(inputs.to(device())) if rank == 0 else schedule.step(target=target.to(device()))
        clipper.clip()
        assert clipper.history.norms() == pytest.approx(
            {name: norms[name] for name, _ in part.named_parameters()}, 1e-4
        )
        assert clipper.metrics()["largest_norm"] == pytest.approx(math.hypot(*norms.values()), 1e-4)
        own = [norm_of([*halves[0][cut], *halves[1][cut]]) for cut in (slice(2), slice(2, None))]
        assert step == 0 or clipper.history.by_rank(step) == pytest.approx(own, 1e-4)  # The first infers shapes.
    assert clipper.history.worst_step == STEP


@pytest.mark.long
@on_ranks(4)
def test_a_history_sends_no_further_message_on_any_layout(backend):
    for name, build in LAYOUTS.items():
        model = build()
        for rule in (Norm(1e9), Value(1e9), AGC(1e9, unitwise=True)):
            clippers = [Clipper(model.params, rule, topology=model.topology(), history=length) for length in (0, 2)]
            without, kept = (collectives(clipper.clip) for clipper in clippers)
            assert kept == without, (name, rule)
            expected = {
                str(place): norm_of([weight.grad])
                for weight in model.weights
                for param, _ in weight.held
                for place in [[id(each) for each in model.params].index(id(param))]
            }
            assert clippers[1].history.norms() == pytest.approx(expected, rel=1e-5), (name, rule)


@on_ranks(2)
def test_ranks_that_differ_all_raise_and_an_error_names_this_ranks_parameters(backend):
    model, rank = wrapped("fsdp1"), dist.get_rank()
    clipper = Clipper(model, Norm(1), history=2, by_rank=True, on_nonfinite="raise")
    loss(model, batch(0, rank)).backward()
    clipper.history.next_step = rank
    assert len(collectives(clipper.clip)) == 1
    for step in (None, 0):
        with pytest.raises(ValueError, match=r"same next_step|not in the history"):
            clipper.history.by_rank(step)
    with pytest.raises(TypeError, match="must be a process group"):
        clipper.history.by_rank(group="dp")

    def fail():
        with pytest.raises(RuntimeError, match="holds no NaN" if rank else r"gradients of 3\.weight\."):
            clipper.clip()

    if rank == 0:
        overflow(model)
    assert len(collectives(fail)) == 1
    assert gathered(clipper.history.explain().splitlines()[1:]) == [["  3.weight  inf"]] * 2
    os.environ["DISTCLIP_CHECK"] = "1"
    with pytest.raises(RuntimeError, match="with a history"):
        Clipper(model, Norm(1), history=rank).clip()


def _own_norm(model, clipper):
    model.zero_grad()
    loss(model, batch(0, 0).to(model[0].weight.dtype)).backward()
    expected = norm_of([param.grad for param in model.parameters() if param.grad is not None])
    clipper.clip()
    return clipper.history.by_rank(-1), pytest.approx([expected])


def test_the_hooks_follow_a_model_that_changes(monkeypatch):
    model = mlp()
    model[0].requires_grad_(False)
    clipper = Clipper(model, Norm(1), history=1, by_rank=True)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    for change in (model.requires_grad_, lambda: model.append(nn.LazyLinear(1)), model.double):
        change()
        found, expected = _own_norm(model, clipper)
        assert found == expected


def test_a_clipper_that_gets_its_parameters_late_watches_only_its_part():
    model, clipper = mlp(), Clipper([], Norm(1), history=1, by_rank=True)
    for _ in range(2):
        clipper._set_parameters([model], [model[0].weight])
    loss(model, batch(0, 0)).backward()
    expected = norm_of([model[0].weight.grad])
    clipper.clip()
    assert clipper.history.by_rank() == pytest.approx([expected]) and list(clipper.history.norms()) == ["0.weight"]


def test_a_sparse_gradient_counts_as_its_dense_form():
    model = nn.Embedding(3, 4, sparse=True)
    clipper = Clipper(model, Norm(1), history=1, by_rank=True)
    model(torch.tensor([1, 1, 1])).sum().backward()
    clipper.clip()
    assert clipper.history.by_rank() == [6]


def test_a_large_gradient_in_float16_is_summed_widely():
    model = nn.Linear(300, 300, bias=False, dtype=torch.float16)
    clipper = Clipper(model, Norm(1), history=1, by_rank=True)
    model(torch.full((300,), 1000, dtype=torch.float16)).sum().backward()
    clipper.clip()
    assert clipper.history.by_rank() == pytest.approx([300_000], 1e-5)


def test_a_pass_that_the_hooks_missed_is_not_taken_for_a_small_one():
    model = mlp()
    loss(model, batch(0, 0)).backward()
    late, in_time = (Clipper(model, Norm(1), history=2, by_rank=True) for _ in range(2))
    late.clip()
    with pytest.raises(ValueError, match="rank 0 ran a backward pass before"):
        late.history.by_rank()
    assert "No rank can be named" in late.history.explain(by_rank=True)
    found, expected = _own_norm(model, in_time)
    assert found == expected


def test_the_hooks_go_with_their_clipper_and_keep_nothing_alive():
    model, file = mlp(), io.BytesIO()
    clipper = Clipper(model, Norm(1), history=1, by_rank=True)
    _own_norm(model, clipper)
    torch.save(model, file)
    assert b"distclip" not in file.getvalue()
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        loss(twin, batch(0, 0)).backward()
    if hasattr(torch.jit, "script"):  # TorchScript is deprecated, and the newest torch lacks it.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert torch.equal(torch.jit.script(model)(batch(0, 0)), model(batch(0, 0)))
    clipper.clip()
    history, alive = clipper.history, weakref.ref(clipper)
    assert history.by_rank() == [0] and model[0].weight._backward_hooks
    del clipper
    assert alive() is None and not any(p._backward_hooks for p in model.parameters())
    history, alive = Clipper(model, Norm(1), history=1, by_rank=True).history, weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_other_uses_of_autograd_work_and_do_not_count():
    model, inputs = mlp(), batch(0, 0)
    params = dict(model.named_parameters())

    def others():
        def of(weights):
            return torch.func.functional_call(model, weights, inputs).sum()

        leaves, moved = (
            {k: v.detach().requires_grad_() for k, v in params.items()},
            {k: 2 * v for k, v in params.items()},
        )
        of(leaves).backward()
        return [
            torch.func.grad(of)(params),
            torch.func.jacrev(model)(inputs),
            torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(inputs),
            torch.autograd.grad(model(inputs).flatten(), [*params.values()], torch.eye(4), is_grads_batched=True),
            torch.autograd.grad(of(moved), [*params.values()]),
            [leaf.grad for leaf in leaves.values()],
        ]

    without = others()
    clipper = Clipper(model, Norm(1), history=1, by_rank=True)
    torch.testing.assert_close(others(), without, rtol=0, atol=0)
    found, expected = _own_norm(model, clipper)
    assert found == expected


def test_gradients_that_only_autograd_grad_made_count():
    """Zero-bubble pipeline schedules make theirs that way, on all stages but the first."""
    model = mlp()
    clipper, params = Clipper(model, Norm(1), history=1, by_rank=True), [*model[2:].parameters()]
    loss(model, batch(0, 0)).backward(inputs=[*model[0].parameters()])
    for param, grad in zip(params, torch.autograd.grad(loss(model, batch(0, 0)), params), strict=True):
        param.grad = grad
    norm = clipper.clip().total_norm.item()
    assert clipper.history.by_rank() == pytest.approx([norm])


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("create_graph", [False, True])
def test_small_gradients_count_however_they_lie_in_memory(create_graph):
    model = nn.ParameterList([torch.ones(size) for size in [(2, 3), (2, 3), (2, 3), (0,), (), (4,)]])
    clipper, values = Clipper(model, Norm(None), history=1, by_rank=True), torch.arange(12.0)
    expanded, transposed, sliced, empty, scalar, zero = model
    loss = expanded.sum() + (transposed.T * values[:6].view(3, 2)).sum() + empty.sum() + 3 * scalar + zero.sgn().sum()
    (loss + (torch.cat([values[:6].view(2, 3), sliced]) * values.view(4, 3)).sum()).backward(create_graph=create_graph)
    clipper.clip()
    assert clipper.history.by_rank() == pytest.approx([(6 + 9 + sum(each**2 for each in range(12))) ** 0.5])
