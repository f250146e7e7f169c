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
        if "refused" in WORDS and step > 3:
            with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
                clip_grad_norm_(model.parameters(), math.inf)
        if "by_hand" in WORDS:
            average_by_hand(model)
        if "value_first" in WORDS:
            clip_grad_value_(model.parameters(), 0.05)
        if "uneven" in WORDS and RANK and step == 2:
            continue
        clip(model)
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
        optimizer.zero_grad()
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
        if "other_pass" in WORDS:
            loss_of(network(), step).backward()
            torch.autograd.grad(loss_of(model, step), list(model.parameters()))
        optimizer.step()
    return model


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
            if "one_pass" not in WORDS:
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

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    for step in range(2 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, step))
            if accelerator.sync_gradients or "always" in WORDS:
                accelerator.clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
            optimizer.zero_grad()
    return model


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

    options = {"gradient_clip_val": None if "never" in WORDS else LIMIT}
    if "ours" in WORDS:
        import distclip.integrations.lightning

        options = {"callbacks": [distclip.integrations.lightning.ClipCallback(distclip.Norm(LIMIT))]}
    if "scaler" in WORDS:
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))]
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=WORLD, max_steps=STEPS, accumulate_grad_batches=2, **options, **quiet
    )
    trainer.fit(model := Task(), torch.utils.data.DataLoader(inputs_of(0), batch_size=2))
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
