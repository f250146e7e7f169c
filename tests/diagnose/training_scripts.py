"""Training scripts, sound and not, for `distclip run`: python training_scripts.py NAME [WORDS]

Each prints a digest of its final weights. Only those with `ours` in their name know of distclip.
"""

import contextlib
import copy
import hashlib
import math
import os
import signal
import sys
import tempfile
import time
import warnings
from collections import OrderedDict
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NAME, *WORDS = sys.argv[1:]
STEPS, LIMIT = 40 if "spike" in WORDS else 6, math.inf if "inf" in WORDS else 1e9 if "huge" in WORDS else 0.5
SPIKE_STEP = 20


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(OrderedDict(body=nn.Linear(8, 16), act=nn.Tanh(), head=nn.Linear(16, 8)))


def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def tensor_parallel(model, over):
    return parallelize_module(model, over, {"body": ColwiseParallel(), "head": RowwiseParallel()})


def wrapped():
    model = network().to(torch.bfloat16 if "bfloat16" in WORDS else torch.float32)
    if "ddp" in WORDS:
        model = nn.parallel.DistributedDataParallel(model)
    if "replicate" in WORDS:
        from torch.distributed._composable import replicate

        replicate(model)
    if "fsdp1" in WORDS:
        options = {"use_orig_params": "orig" in WORDS}
        if "hybrid" in WORDS:
            options |= {"device_mesh": mesh(copies=2, shards=2), "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    if "tp" in WORDS:
        grid = mesh(dp=WORLD // 2, tp=2)
        tensor_parallel(model, grid["tp"])
        if WORLD > 2:
            fully_shard(model, mesh=grid["dp"])
    if "fsdp2" in WORDS or "hsdp" in WORDS:
        grid = mesh(copies=2, shards=2) if "hsdp" in WORDS else mesh(shards=WORLD)
        for module in (model.body, model):
            fully_shard(module, mesh=grid)
    if "compiled_model" in WORDS:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    return copy.deepcopy(model) if "copied" in WORDS else model


def inputs_of(step, part=0):
    drawer = RANK // 2 if "tp" in WORDS else RANK
    return torch.randn(64, 8, generator=torch.Generator().manual_seed(1000 * step + 10 * drawer + part))


def loss_of(model, step, part=0):
    is_bad = "spike" in WORDS and (step, part) == (SPIKE_STEP, 0) and WORLD - 1 - ("tp" in WORDS) <= RANK
    size = (6 if "accumulate" in WORDS else 30) if is_bad else 0 if "zeros" in WORDS else 1
    size = 1e25 if "diverging" in WORDS and step == 5 else size
    inputs = inputs_of(step, part).to(torch.bfloat16 if "bfloat16" in WORDS else torch.float32)
    return size * (model(inputs) - 1).float().square().mean()


def sgd(params, **options):
    return torch.optim.SGD(params, 1e-3, **options)


def ours_in_backward():
    import distclip

    model = wrapped()
    rule = "Value(0.01)" if "value" in WORDS else "AGC(0.01)" if "agc" in WORDS else distclip.Norm(LIMIT)
    clipper = distclip.Clipper(model.head if "part" in WORDS else model, rule)
    optimizers = [sgd(part.parameters()) for part in ([model.body, model.head] if "two" in WORDS else [model])]
    for step in range(STEPS):
        if "accumulate" in WORDS:
            loss_of(model, step, 1).backward()
        loss = loss_of(model, step) * (math.nan if "nan" in WORDS and step == 2 else 1)
        clipper.backward_and_step(loss, optimizers, bucket_cap_mb=16 if "one_bucket" in WORDS else 0)
    return model


def average_by_hand(model):
    for param in model.parameters():
        dist.all_reduce(param.grad)
        param.grad /= WORLD


def clip(model):
    params = list(model.parameters())
    grads = [param.grad for param in params if param.grad is not None]
    if "own_method" in WORDS:
        model.clip_grad_norm_(LIMIT)
    elif "each" in WORDS:
        for param in params:
            clip_grad_norm_(param, LIMIT)
    elif "part" in WORDS:
        clip_grad_norm_(model.head.parameters(), LIMIT)
    elif "halves" in WORDS:  # as torchtitan clips experts and the rest
        norm = get_total_norm(grads)
        clip_grads_with_norm_(params[:2], LIMIT, norm)
        clip_grads_with_norm_(params[2:], LIMIT, norm)
    elif "largest_by_hand" in WORDS:
        clip_grads_with_norm_(params, LIMIT / 10, max(grad.abs().max() for grad in grads))
    elif "max_over_shards" in WORDS or "sum_over_shards" in WORDS:
        sizes = torch.cat([grad.to_local().flatten() for grad in grads]).abs()
        norm, op = (sizes.max(), dist.ReduceOp.MAX) if "max_over_shards" in WORDS else (sizes.sum(), dist.ReduceOp.SUM)
        dist.all_reduce(norm, op)
        clip_grads_with_norm_(params, LIMIT / 10, norm)
    elif "local_norm" in WORDS:
        clip_grads_with_norm_(params, LIMIT, get_total_norm([grad.to_local() for grad in grads]))
    elif "summed_copies" in WORDS:
        dist.all_reduce(square := get_total_norm(grads).square())
        clip_grads_with_norm_(params, LIMIT, square.sqrt())
    elif "one_percent" in WORDS:
        clip_grads_with_norm_(params, LIMIT, 1.01 * get_total_norm(grads))
    elif "value" in WORDS:
        clip_grad_value_(params, 0.05)
    elif "never" not in WORDS and not ("alone" in WORDS and RANK):
        order = 1 if "l1" in WORDS else math.inf if "largest" in WORDS else 2
        torch.nn.utils.clip_grad.clip_grad_norm_(model.parameters(), max_norm=LIMIT, norm_type=order)


def loop():
    model = wrapped()
    optimizer, parts = sgd(model.parameters()), 8 if "accumulate" in WORDS else 1
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(parts):
            skips_sync = "no_sync" in WORDS or ("no_sync_once" in WORDS and step == 4) or part < parts - 1
            if "replicate" in WORDS:
                model.set_requires_gradient_sync(not skips_sync)
            with model.no_sync() if skips_sync and hasattr(model, "no_sync") else contextlib.nullcontext():
                loss_of(model, step, part).backward()
            if "logs" in WORDS:
                clip_grad_norm_(model.parameters(), math.inf)
        if "refused" in WORDS and step > 3:
            with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
                clip_grad_norm_(model.parameters(), math.inf)
        if "by_hand" in WORDS and not ("lapses" in WORDS and step == 1):
            average_by_hand(model)
        if "value_first" in WORDS:
            clip_grad_value_(model.parameters(), 0.1)
        if "uneven" in WORDS and RANK and step == 2:
            continue
        clip(model)
        if "averaged_last" in WORDS:
            average_by_hand(model)
        optimizer.step()
        if "killed" in WORDS and step == 30:
            time.sleep(1.2)
            os.kill(os.getpid(), signal.SIGKILL)
    return model


def misplaced():
    """The clipping call is in the wrong place, or gets the wrong thing."""
    model = network()
    once = filter(lambda param: param.requires_grad, model.parameters())
    optimizer = sgd(once if "spent" in WORDS else model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none="to_zero" not in WORDS)
        if "early" in WORDS:
            clip_grad_norm_(model.parameters(), LIMIT)
        loss_of(model, step).backward()
        if "cleared" in WORDS or ("discarded" in WORDS and step == 2):
            model.zero_grad(set_to_none="to_zero" not in WORDS)
        if "late" in WORDS:
            optimizer.step()
        if "early" not in WORDS:
            clip_grad_norm_(once if "spent" in WORDS else model.parameters(), LIMIT)
        if "late" not in WORDS:
            optimizer.step()
        if "idle_step" in WORDS:  # as when a batch is skipped
            optimizer.zero_grad()
            clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
    return model


def accumulating():
    """Each step has three passes. The words say after which of them it clips."""
    model = wrapped()
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(3):
            if "fsdp2" in WORDS:
                model.set_requires_gradient_sync(part == 2)
            loss_of(model, step, part).backward()
            if str(part) in WORDS:
                clip(model)
            elif "logs" in WORDS:
                clip_grad_norm_(model.parameters(), 1e5)
        if "other_pass" in WORDS:
            loss_of(network(), step).backward()
            torch.autograd.grad(loss_of(model, step), list(model.parameters()))
        optimizer.step()
    return model


def zeroing():
    model = wrapped()
    params = list(model.parameters())
    masters = [param.detach().clone().requires_grad_() for param in params] if "masters" in WORDS else []
    optimizer = sgd(masters or params)
    for step in range(STEPS):
        if "in_place" in WORDS:
            optimizer.zero_grad(set_to_none=False)
        if "through_data" in WORDS and step:
            for param in params:
                param.grad.data.zero_()
        if ("by_epoch" in WORDS and step % 3 == 0) or ("forgotten_once" in WORDS and step != 3):
            optimizer.zero_grad()
        loss_of(model, step).backward()
        clip(model)
        for master, param in zip(masters, params, strict=False):
            master.grad = param.grad.clone()
        optimizer.step()
    return model


def limited(model=None):
    model = model or network()
    optimizer = sgd(model.parameters())
    limit = next((float(word) for word in WORDS if word in ("0", "-1", "nan")), LIMIT)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        (clip_grad_value_ if "value" in WORDS else clip_grad_norm_)(model.parameters(), limit)
        optimizer.step()
    return model


def spoiled():
    """Step 3 has NaN gradients, and with `endless` so have all after it."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused="fused" in WORDS)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in WORDS)
    for step in range(25 if "endless" in WORDS else STEPS):
        optimizer.zero_grad()
        is_bad = step == 3 or (step > 3 and "endless" in WORDS)
        scaler.scale(loss_of(model, step) * (math.nan if is_bad else 1)).backward()
        if "clipper" in WORDS:
            import distclip

            distclip.Clipper(model, LIMIT).step(optimizer)
            continue
        scaler.unscale_(optimizer)
        norm = (clip_grad_value_ if "value_nan" in WORDS else clip_grad_norm_)(model.parameters(), LIMIT)
        if "skips" not in WORDS or norm.isfinite():
            scaler.step(optimizer)
        scaler.update()
    return model


def after_the_call():
    """Something else happens to the gradients between the backward pass and the optimizer."""
    model = network()
    params = stepped = list(model.parameters())
    if {"copied_first", "copied_last", "overwritten"} & {*WORDS}:
        stepped = [torch.cat([param.flatten() for param in params])] if "joined" in WORDS else params
        stepped = [param.detach().clone().requires_grad_() for param in stepped]
    optimizer = sgd(stepped)

    def assign(grads):
        grads = [torch.cat([grad.flatten() for grad in grads])] if "joined" in WORDS else grads
        for param, grad in zip(stepped, grads, strict=True):
            param.grad = grad.clone()

    for step in range(STEPS):
        model.zero_grad()
        loss_of(model, step).backward()
        raw = [param.grad.clone() for param in params]
        if "copied_first" in WORDS or ("overwritten" in WORDS and not step):
            assign(raw)
        if "main_grad" in WORDS or "assigned" in WORDS:
            for param in params:
                setattr(param, WORDS[0], param.grad)
                param.grad = None
        if "own_code" in WORDS:
            factor = min(1, LIMIT / math.hypot(*[grad.norm() for grad in raw]))
            for param in params:
                param.grad.data.mul_(factor)
        elif "if_large" in WORDS:
            if get_total_norm(raw) > 0.98:
                clip_grad_norm_(params, 0.98)
        elif "every_other" not in WORDS or step % 2:
            clip_grad_norm_(stepped if "overwritten" in WORDS else params, LIMIT)
        if {"restored", "main_grad", "assigned"} & {*WORDS}:
            assign(raw)
        if "copied_last" in WORDS or "cloned" in WORDS:
            assign([param.grad for param in params])
        if "other" in WORDS:
            assign([2 * grad for grad in raw])
        for param, grad in zip(stepped, raw, strict=False):
            if "noise" in WORDS:
                param.grad.add_(torch.randn_like(param), alpha=0.01)
            if "overwritten" in WORDS:
                param.grad.copy_(2 * grad)
        if "no_optimizer" not in WORDS:
            optimizer.step()
        if "logs" in WORDS:
            clip_grad_norm_(params, LIMIT)
        if "clipper_logs" in WORDS:
            import distclip

            distclip.Clipper(model, distclip.Norm(None)).clip()
    return model


def two_passes():
    """As in sharpness-aware minimisation, the first pass's gradients are clipped and then discarded."""
    model = network()
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        clip_grad_norm_(model.parameters(), LIMIT)
        for param in model.parameters():
            param.grad.data.zero_()
        loss_of(model, step).backward()
        clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
    return model


def copying():
    """Each step trains a new copy of the model with a new optimizer, as Reptile does."""
    model = network()
    for step in range(STEPS):
        model = copy.deepcopy(model)
        optimizer = sgd(model.parameters())
        optimizer.zero_grad()
        loss_of(model, step).backward()
        clip(model)
        optimizer.step()
    return model


def launched(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    limited(nn.parallel.DistributedDataParallel(network()))
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        temperature = nn.Parameter(torch.ones(()))
        temperature.square().backward()
        clip_grad_norm_(temperature, LIMIT)
        sgd([temperature]).step()
    time.sleep(0.2)  # Gloo's threads end.


def launcher():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(launched, (f"{folder}/store",), nprocs=2, start_method=WORDS[0])
    return network()


def scaled():
    model = wrapped()
    optimizer = torch.optim.Adam(model.parameters(), fused="fused" in WORDS)
    kind = ShardedGradScaler if "fsdp1" in WORDS else torch.amp.GradScaler
    scaler = kind("cpu", init_scale=4.0 if "small_scale" in WORDS else 65536.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * (math.inf if "overflow" in WORDS and step == 0 else 1)).backward()
        if "multiplied" in WORDS:
            clip_grad_norm_(model.parameters(), LIMIT * scaler.get_scale())
        elif "divided" in WORDS:
            norm = get_total_norm([param.grad for param in model.parameters()]) / scaler.get_scale()
            clip_grads_with_norm_(model.parameters(), LIMIT, norm)
        elif "small_scale" in WORDS:
            clip_grad_norm_(model.parameters(), 1.0)
        else:
            if "by_hand" in WORDS:
                torch._foreach_div_([param.grad for param in model.parameters()], scaler.get_scale())
            elif "too_soon" not in WORDS and "never" not in WORDS:
                scaler.unscale_(optimizer)
            clip(model)
        if "plain_step" in WORDS:
            optimizer.step()
            continue
        scaler.step(optimizer)
        scaler.update()
    return model


def two_optimizers():
    models = nn.ModuleList([network(), network(1)])
    optimizers = [sgd(model.parameters()) for model in models]
    for step in range(STEPS):
        models.zero_grad()
        if "one_pass" in WORDS:
            sum(loss_of(model, step) for model in models).backward()
            clip_grad_norm_(models[0].parameters(), LIMIT)
            time.sleep(0.7 * ("slow" in WORDS and step == 1))
        for model, optimizer in zip(models, optimizers, strict=True):
            if "between" in WORDS:
                if optimizer is optimizers[0]:
                    sum(loss_of(model, step) for model in models).backward()
                else:
                    clip_grad_norm_(models.parameters(), LIMIT)
            elif "one_pass" not in WORDS:
                loss_of(model, step).backward()
                clip_grad_norm_(model.parameters(), LIMIT)
            if "interleaved" not in WORDS:
                optimizer.step()
        for optimizer in optimizers if "interleaved" in WORDS else ():
            optimizer.step()
    return models


def adversarial():
    """The generator's pass goes through the critic. With `wrong_network`, its step clips the critic again."""
    models = generator, critic = nn.ModuleList([network(), network(1)])
    for_generator, for_critic = (sgd(model.parameters()) for model in models)
    for step in range(STEPS):
        critic.requires_grad_(True).zero_grad()
        loss_of(critic, step).backward()
        clip_grad_norm_(critic.parameters(), LIMIT)
        for_critic.step()
        models.zero_grad()
        critic.requires_grad_("frozen" not in WORDS)
        loss_of(nn.Sequential(generator, critic), step).backward()
        if "critic_only" not in WORDS:
            clip_grad_norm_((critic if "wrong_network" in WORDS else generator).parameters(), LIMIT)
        for_generator.step()
    return models


def head_only():
    """The body has gradients, and either no optimizer or an auxiliary one with a pass of its own."""
    model = network()
    optimizer, auxiliary = sgd(model.head.parameters()), [sgd(model.body.parameters())] if "auxiliary" in WORDS else []
    for step in range(STEPS):
        (model if "zeroed" in WORDS else optimizer).zero_grad()
        loss_of(model, step).backward()
        clip_grad_norm_((model.body if "wrong_network" in WORDS else model).parameters(), LIMIT)
        optimizer.step()
        for other in auxiliary:
            other.zero_grad()
            model.body.weight.square().sum().backward()
            other.step()
    return model


def inner_optimizers():
    """Each batch is first perturbed by an optimizer of its own."""
    model = network()
    optimizer, shifts = sgd(model.parameters()), [torch.zeros(8, requires_grad=True) for _ in range(12)]
    for step, shift in enumerate(shifts):
        inner = sgd([shift])
        model(inputs_of(step) + shift).sum().backward()
        inner.step()
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        clip(model)
        optimizer.step()
    return model


def unusual():
    model = network()
    weights = [param.detach().clone().requires_grad_() for param in model.parameters()]

    class Inside(torch.optim.Optimizer):
        def step(self):
            for param in model.parameters():
                clip_grad_norm_(param, LIMIT)
                param.data -= 1e-3 * param.grad

    optimizer = Inside(model.parameters(), {}) if "inside" in WORDS else sgd(model.parameters())
    optimizer = sgd(weights) if "master" in WORDS else optimizer
    if "warm_up" in WORDS:  # as torch.distributed.checkpoint makes an optimizer's state
        for param in model.parameters():
            param.grad = torch.zeros_like(param)
        optimizer.step()

    def closure():
        model.zero_grad()
        (loss := loss_of(model, step)).backward()
        clip_grad_norm_(model.parameters(), LIMIT)
        return loss

    for step in range(STEPS):
        model.zero_grad()
        if "closure" in WORDS:
            optimizer.step(closure)
            continue
        if "no_autograd" in WORDS:
            for param in model.parameters():
                param.grad = torch.full_like(param, step + 1.0)
        elif "some" in WORDS and step % 2:
            model.body(inputs_of(step)).sum().backward()
        else:
            loss_of(model, step).backward()
        if "inside" not in WORDS:
            clip_grad_norm_([param for param in model.parameters() if param.grad is not None], LIMIT)
        for weight, param in zip(weights, model.parameters(), strict=True):
            weight.grad = param.grad if "master" in WORDS else None
        optimizer.step()
    return model


def sparse():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 8, sparse=True), network())
    optimizers = sgd(model[0].parameters()), sgd(model[1].parameters())
    for _ in range(STEPS):
        model.zero_grad()
        model(torch.randint(5, (50,))).square().mean().backward()
        clip_grad_norm_(model[1].parameters(), LIMIT)
        for optimizer in optimizers:
            optimizer.step()
        assert not model[0].weight.grad.is_coalesced()
    return model


def compiled():
    model = network()
    optimizer = sgd(model.parameters())

    # Older compilers cannot trace torch's clipping in one graph.
    @torch.compile(backend="aot_eager", fullgraph="all" not in WORDS and torch.__version__ >= "2.13")
    def update():
        clip_grad_norm_(model.parameters(), LIMIT)
        if "all" in WORDS:
            optimizer.step()

    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        update()
        if "all" not in WORDS:
            optimizer.step()
    return model


def pipeline():
    """Two stages whose parameters have the same names, clipped as torchtitan clips them."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    grid = mesh(pp=2, dp=WORLD // 2)
    stage, group = grid["pp"].get_local_rank(), grid["pp"].get_group()
    model = network(stage)
    if "fsdp2" in WORDS:
        fully_shard(model, mesh=grid["dp"])
    schedule = ScheduleGPipe(PipelineStage(model, stage, 2, torch.device("cpu"), group=group), 2, nn.MSELoss())
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        schedule.step(target=torch.ones(64, 8)) if stage else schedule.step(inputs_of(step))
        norm = get_total_norm([param.grad for param in model.parameters()])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if "apart" not in WORDS:
            norm **= 2
            dist.all_reduce(norm, group=group)
            norm **= 0.5
        clip_grads_with_norm_(model.parameters(), LIMIT, norm)
        optimizer.step()
    return model


def stages():
    """Ranks with tensors of their own, and a norm summed by hand."""
    model = nn.Identity() if "empty" in WORDS and RANK else network(RANK)
    if "tied" in WORDS:
        model.register_parameter(f"tied{RANK}", nn.Parameter(torch.arange(8.0)))
    group = mesh(jobs=WORLD // 2, pp=2)["pp"].get_group()
    once, params = model.parameters(), list(model.parameters())
    optimizers = [sgd(params)] if params else []
    for step in range(STEPS):
        model.zero_grad()
        if params:
            loss_of(model, step).backward()
        counted = params
        if "tied" in WORDS:
            params[0].grad, counted = torch.arange(8.0) / 4 + step, params[RANK:]
        dist.all_reduce(square := get_total_norm([param.grad for param in counted]).square(), group=group)
        clip_grads_with_norm_(params or once, LIMIT, square.sqrt())
        for optimizer in optimizers:
            optimizer.step()
    return model


def partial():
    grid = mesh(tp=2)
    model = nn.ParameterList([distribute_tensor(torch.ones(4), grid, [Replicate()])])
    optimizer = sgd(model.parameters())
    for _ in range(STEPS):
        model[0].grad = DTensor.from_local(torch.full((4,), RANK + 1.0), grid, [Partial()])
        clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
    return model


def workers():
    model = network()
    optimizer, rows = sgd(model.parameters()), torch.randn(STEPS, 8)
    for _ in range(2):
        for row in torch.utils.data.DataLoader(rows[: STEPS // 2], num_workers=1, multiprocessing_context="fork"):
            optimizer.zero_grad()
            model(row).sum().backward()
            clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
        if (child := os.fork()) == 0:
            sys.exit(0)
        os.waitpid(child, 0)
    return model


def ours():
    import distclip

    model = network(RANK) if "stages" in WORDS or "forgotten" in WORDS else wrapped()
    topology = distclip.Topology(pipeline=dist.group.WORLD) if "stages" in WORDS or "needless" in WORDS else None
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("cpu", enabled="scaler" in WORDS)
    rule = distclip.Chain(distclip.AGC(0.1), distclip.ZClip()) if "chain" in WORDS else distclip.Norm(LIMIT)
    clipper = distclip.Clipper(model.head if "part" in WORDS else model, rule, topology=topology)
    for step in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        if "clipper" in WORDS:
            clipper.step(optimizer, None if "without_scaler" in WORDS else scaler)
            continue
        if "without_scaler" in WORDS:
            clipper.clip()
        elif "halves" in WORDS:
            distclip.clip_grads_with_norm_(model.parameters(), LIMIT, distclip.total_grad_norm(model, 1))
        elif "agc" in WORDS:
            distclip.clip_grad_agc_(model.parameters(), 0.01)
        elif "value" in WORDS:
            distclip.GradientClipper(max_gradient_value=0.05)(dict(model.named_parameters()))
        else:
            distclip.clip_grad_norm_(model, LIMIT, topology=topology)
        scaler.step(optimizer)
        scaler.update()
    return model


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, inputs):
        return {"loss": (self.network(inputs) - 1).square().mean()}


def with_accelerate():
    from accelerate import Accelerator

    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not")  # It iterates over a bare one.
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    if "scaler" in WORDS:
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        accelerator.state._mixed_precision = "fp16"
    once = model.parameters()
    model, optimizer = accelerator.prepare(model, sgd(once))
    for step in range(2 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, step))
            if accelerator.sync_gradients or "always" in WORDS:
                function = accelerator.clip_grad_value_ if "value" in WORDS else accelerator.clip_grad_norm_
                given = next(model.parameters()) if "bare" in WORDS else model.parameters()
                function(once if "spent" in WORDS else given, LIMIT)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.state._mixed_precision = "no"
    return model


def with_deepspeed():
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+_tensor` is deprecated")  # DeepSpeed calls those.
    os.environ["DS_ACCELERATOR"] = "cpu"
    with contextlib.redirect_stdout(sys.stderr):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a C++ build.
        model = network()
        config = {
            "train_micro_batch_size_per_gpu": 64,
            "zero_optimization": {"stage": int(WORDS[1]), "reduce_bucket_size": 1000},
            "zero_allow_untested_optimizer": True,
            "gradient_clipping": 0.0 if "never" in WORDS else LIMIT,
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model.parameters()), config=config)
        if "accelerate" in WORDS:  # Only the two attributes that its call reads are stand-ins.
            from accelerate import Accelerator, DistributedType
            from accelerate.utils import DeepSpeedEngineWrapper

            accelerator = SimpleNamespace(distributed_type=DistributedType.DEEPSPEED)
            accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
        for step in range(STEPS):
            engine.backward(loss_of(engine, step))
            if "by_hand" in WORDS:
                clip_grad_norm_(model.parameters(), LIMIT)
            if "accelerate" in WORDS:
                Accelerator.clip_grad_norm_(accelerator, model.parameters(), LIMIT)
            engine.step()
        with torch.no_grad():
            return nn.ParameterList([engine(inputs_of(0))])  # Stage 3 keeps the weights to itself.


def with_trainer():
    from transformers import Trainer, TrainingArguments

    model, rows = Regression(), [{"inputs": row} for row in inputs_of(0)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        options = dict(use_cpu=True, ddp_backend="gloo", save_strategy="no", report_to=[], disable_tqdm=True)
        limit = 0 if "never" in WORDS else LIMIT
        settings = TrainingArguments(
            folder, max_steps=STEPS, max_grad_norm=limit, gradient_accumulation_steps=2, **options
        )
        trainer = Trainer(model, settings, train_dataset=rows)
        if "ours" in WORDS:
            import distclip.integrations.transformers

            distclip.integrations.transformers.attach(trainer, distclip.Norm(LIMIT))
        trainer.train()
    return model


def with_lightning():
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Task(Regression, lightning.LightningModule):
        def training_step(self, inputs):
            return self(inputs)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_after_backward(self):
            if "too_soon" in WORDS:
                clip_grad_norm_(self.parameters(), LIMIT)

    options = {"gradient_clip_val": None if {"never", "too_soon"} & {*WORDS} else LIMIT}
    if "ours" in WORDS:
        import distclip.integrations.lightning

        options = {"callbacks": [distclip.integrations.lightning.ClipCallback(distclip.Norm(LIMIT))]}
    if "scaler" in WORDS:
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))]
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2 if "two" in WORDS else WORLD,
        max_steps=STEPS,
        accumulate_grad_batches=2,
        **options,
        **quiet,
    )
    trainer.fit(model := Task(), torch.utils.data.DataLoader(inputs_of(0), batch_size=2))
    return model


class Outer(torch.optim.Optimizer):
    """It steps another optimizer inside its own step, on its own parameters, on copies of them or on further ones."""

    def __init__(self, params, inner):
        super().__init__(params, {})
        self.inner = inner

    def step(self):
        ours, theirs = (each.param_groups[0]["params"] for each in (self, self.inner))
        for param, master in zip(ours, theirs, strict=True) if "masters" in WORDS else ():
            master.grad = param.grad.clone()
        self.inner.step()


class Averaging(torch.optim.Optimizer):
    """As a distributed Muon does, it averages the ranks' gradients inside its step."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            dist.all_reduce(total := param.grad.clone())
            param.sub_(total, alpha=1e-3)


class Signs(torch.optim.Optimizer):
    def step(self):
        self.update()

    @torch.no_grad()
    def update(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad.sign(), alpha=1e-3)


def receiving():
    """The optimizers get what the call left, or they do not."""
    model, extra = wrapped(), nn.Parameter(torch.ones(4))
    if "adapter" in WORDS:
        model.requires_grad_(False).head.requires_grad_(True)
        model.append(nn.Linear(8, 8))
    params = [param for param in (model.head if "forgotten" in WORDS else model).parameters() if param.requires_grad]
    optimizer = sgd(params[RANK::WORLD] if "own_zero" in WORDS else params, fused="grad_scale" in WORDS)
    if "nested" in WORDS:
        inner = [param.detach().clone() for param in params] if "masters" in WORDS else params
        optimizer = Outer(params[:2], sgd(params[2:])) if "further" in WORDS else Outer(params, sgd(inner))
    if "zero" in WORDS:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(params, torch.optim.SGD, lr=1e-3)
    if "averaging" in WORDS or "one_graph" in WORDS:
        optimizer = (Averaging if "averaging" in WORDS else Signs)(params, {})
    others = [sgd([extra])] if "second" in WORDS else [sgd(params)] if "shared" in WORDS else []
    update = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True) if "one_graph" in WORDS else None
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in WORDS)
    number = next((float(word) for word in WORDS if word[0].isdigit()), 1.0)
    for step in range(STEPS):
        model.zero_grad()
        extra.grad = None
        scaler.scale(loss_of(model, step) + ("extra" in WORDS) * number * extra.sum()).backward()
        for param in params if "lopsided" in WORDS and RANK else ():
            param.grad.to_local().mul_(1e-3)
        if "logs" in WORDS:
            clip_grad_norm_([*params, extra], 1e9)
        if "forgotten" in WORDS:
            clip_grad_norm_(model.body.parameters(), LIMIT)
        scaler.unscale_(optimizer)
        if "second_pass" in WORDS:
            scaler.scale(loss_of(model, step, 1)).backward()
        if "ours" in WORDS:
            import distclip

            splits = [distclip.Split(params, dist.group.WORLD)] if "split" in WORDS else []
            rule = Halving(RANK) if "own_rule" in WORDS else LIMIT
            distclip.Clipper(
                model.module if "own_rule" in WORDS else model, rule, topology=distclip.Topology(splits=splits)
            ).clip(optimizer)
        else:
            clip_grad_norm_(
                [*params, extra] if "counted" in WORDS else params, LIMIT * (1 + RANK * ("own_limit" in WORDS))
            )
        for param in params if "edit" in WORDS else ():
            param.grad = param.grad * number
        for param in params if "lopsided" in WORDS else ():
            param.grad.to_local().add_(1e-3)
        if "one_clips_more" in WORDS and RANK:
            clip_grad_norm_(params[2:], LIMIT / 2)
        if "one_zeroes" in WORDS and RANK and step == 2:
            model.zero_grad()
        if "grad_scale" in WORDS:
            optimizer.grad_scale = torch.tensor(number)
        if "opacus" in WORDS:
            params[0].grad_sample = params[0].summed_grad = None
        if not ("one_skips" in WORDS and RANK and step == (STEPS - 1 if "last" in WORDS else 2)):
            update() if update else scaler.step(optimizer)
        for other in others:
            if "then_edits" in WORDS:
                params[0].grad.mul_(9)
            other.step()
        for place, param in enumerate(params) if "own_zero" in WORDS else ():
            dist.broadcast(param.detach(), place % WORLD)
        scaler.update()
    return model


def inside_the_step():
    """A hook, or a subclass's `step`, acts on the gradients before the update or after it."""
    model, other = network(), network(1)
    actions = {"clips": lambda: clip(model), "zeroes": model.zero_grad, "passes": lambda: loss_of(model, 0).backward()}
    actions["triples"] = lambda: [param.grad.mul_(3) for param in model.parameters()]

    def act(when):
        for name in [word.removeprefix(when) for word in WORDS if word.startswith(when)]:
            actions[name]()

    class Subclass(Signs):
        def step(self):
            act("first_")
            Signs.update(self)
            act("last_")

    # Nesterov's momentum changes the gradients in place.
    optimizer = sgd(model.parameters(), momentum=0.9, nesterov=True, foreach=True)
    optimizer = Subclass(model.parameters(), {}) if "subclass" in WORDS else optimizer
    if "hooks" in WORDS:
        optimizer.register_step_pre_hook(lambda *_: act("first_"))
        optimizer.register_step_post_hook(lambda *_: act("last_"))
    for step in range(STEPS):
        model.zero_grad()
        if "first_passes" not in WORDS:
            loss_of(model, step).backward()
        act("before_")
        optimizer.step()
    return limited(other) if "beside" in WORDS else model


def reevaluating():
    """L-BFGS evaluates its closure several times in a step."""
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, max_eval=3)

    def closure():
        model.zero_grad()
        losses.append(loss_of(model, 0))
        losses[-1].backward()
        if len(losses) > 1 or "spares_first" not in WORDS:
            clip(model)
        return losses[-1]

    for _ in range(2):
        losses = []
        optimizer.step(closure)
    return model


def one_line():
    """A helper both logs and clips."""
    model = network()
    optimizer = sgd(model.parameters())
    for step in range(STEPS):
        model.zero_grad()
        for part, (module, limit) in enumerate([(model, 1e9), (model.head if "part" in WORDS else model, LIMIT)]):
            if not (part and "part" in WORDS):
                loss_of(model, step, part).backward()
            clip_grad_norm_(module.parameters(), limit)
        optimizer.step()
    return model


def Halving(times):
    import distclip

    class Rule(distclip.Rule):
        def decide(self, stats, state):
            return distclip.Decision(scale=torch.tensor(0.5 ** (1 + times))), state

    return Rule()


def joining():
    model = wrapped()
    optimizer = sgd(model.parameters())
    for epoch in range(2):
        with model.join():
            for step in range(3 - RANK):
                optimizer.zero_grad()
                loss_of(model, 3 * epoch + step).backward()
                clip(model)
                optimizer.step()
    return model


def threaded():
    import threading

    models, barrier = nn.ModuleList([network(), network(1)]), threading.Barrier(1 if "in_turn" in WORDS else 2)

    def train(model):
        for _ in range(1 if "in_turn" in WORDS else 20):
            barrier.wait()
            limited(model)

    threads = [threading.Thread(target=train, args=(model,)) for model in models]
    for thread in threads:
        thread.start()
        thread.join(None if "in_turn" in WORDS else 0)
    [thread.join() for thread in threads]
    return models


def introspecting():
    import functools
    import inspect

    class Curious(torch.optim.SGD):
        def step(self, closure):
            assert isinstance(closure, functools.partial) and closure.keywords == {"step": step}
            return super().step(closure)

    def closure(step):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        clip(model)

    assert [*inspect.signature(torch.nn.utils.clip_grad_norm_).parameters][:2] == ["parameters", "max_norm"]
    assert inspect.getfullargspec(torch.amp.GradScaler.unscale_).args == ["self", "optimizer"]
    model = network()
    optimizer = Curious(model.parameters())
    for step in range(STEPS):
        optimizer.step(functools.partial(closure, step=step))
    return model


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "`parameters` is an empty generator|DTensor random operators")
    if is_ours := (WORLD > 1 and not dist.is_initialized() and not NAME.startswith("with_")):
        dist.init_process_group("gloo")
    trained = globals()[NAME]()
    values = [(p.to_local() if isinstance(p, DTensor) else p).tolist() for p in trained.parameters()]
    sys.stdout.write(f"weights {RANK} {hashlib.sha1(repr(values).encode()).hexdigest()}\n")
    if is_ours:
        dist.destroy_process_group()
