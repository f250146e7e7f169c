"""A loop on a real DeepSpeed engine. Its arguments are the ZeRO stage and the words that vary it."""

import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

LIMIT = 0.25
STEPS = 3


def layers():
    torch.manual_seed(0)
    return [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8)]


def batch(step, rank):
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + rank))
    return inputs, 5 * inputs


class Alone:
    """An mpu whose ranks each hold the whole model."""

    def __init__(self):
        self.own, _ = dist.new_subgroups(1)
        for kind in ("model_parallel", "tensor_model_parallel"):
            setattr(self, f"get_{kind}_group", lambda: self.own)
            setattr(self, f"get_{kind}_rank", lambda: 0)
            setattr(self, f"get_{kind}_world_size", lambda: 1)
        self.get_data_parallel_group = lambda: dist.group.WORLD
        self.get_data_parallel_rank = dist.get_rank
        self.get_data_parallel_world_size = dist.get_world_size


def make_engine(stage, words, limit):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a C++ build.
    deepspeed.init_distributed("gloo")
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero["offload_optimizer"] = {"device": "cpu" if "offload" in words else "none"}
    if "no_norm" in words:
        zero["compute_grad_norm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": limit,
    }
    if "pipeline" in words:
        model = deepspeed.PipelineModule(layers(), num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    else:
        model = nn.Sequential(*layers())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if "muon" in words:
        config["optimizer"] = {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}}
        zero["reduce_scatter"] = False
        optimizer = None
    mpu = Alone() if "mpu" in words else None
    options = dict(model=model, optimizer=optimizer, model_parameters=[*model.parameters()], mpu=mpu, config=config)
    return deepspeed.initialize(**options)[0]


def clip_with_accelerate(engine, *args, **kwargs):
    """Only the two attributes that its call reads are stand-ins."""
    from accelerate import Accelerator, DistributedType
    from accelerate.utils import DeepSpeedEngineWrapper

    accelerator = SimpleNamespace(distributed_type=DistributedType.DEEPSPEED)
    accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
    Accelerator.clip_grad_norm_(accelerator, engine.parameters(), *args, **kwargs)


def train(stage, words, checkpoint):
    saved = {"saved_without": 0.0, "saved_larger": 2 * LIMIT, "saved_alike": LIMIT}
    for word in saved.keys() & words:
        make_engine(stage, words, saved[word]).save_checkpoint(checkpoint)
    engine = make_engine(stage, words, 0.0 if "no_norm" in words else LIMIT)
    if saved.keys() & words:
        engine.load_checkpoint(checkpoint)
    if "cured" in words:
        engine.optimizer.clip_grad = engine.gradient_clipping()
    if "unclipping" in words:
        engine.optimizer.unscale_and_clip_grads = lambda *args: None
    for step in range(STEPS):
        if "pipeline" in words:
            engine.train_batch(iter([batch(step, 0)]))
            continue
        inputs, targets = batch(step, dist.get_rank())
        engine.backward(nn.functional.mse_loss(engine(inputs), targets))
        if "asks_less" in words:
            clip_with_accelerate(engine, max_norm=0.1)
        if "asks_alike" in words:
            clip_with_accelerate(engine, LIMIT)
        if "asks_l1" in words:
            clip_with_accelerate(engine, LIMIT, 1)
        if "logs" in words:
            clip_with_accelerate(engine, float("inf"))
        engine.step()


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    train(int(sys.argv[2]), sys.argv[3:], checkpoint=sys.argv[1])
