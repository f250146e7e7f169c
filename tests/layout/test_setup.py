"""An undeclared pipeline, and ranks whose messages would not match, get an error and no wrong run or abort."""

import gc
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage

import distclip
from distclip import Clipper, Split, Topology
from models import batch, fsdp2, loss, mlp
from ranks import on_ranks, run


def with_gradients(layer):
    for param in layer.parameters():
        param.grad = torch.ones_like(param)
    return layer


@on_ranks(2)
def test_a_stage_that_clips_by_its_own_norm_is_refused_unless_it_says_so():
    torch.manual_seed(dist.get_rank())
    layer = with_gradients(nn.Linear(4, 1, bias=False))
    stage = PipelineStage(layer, dist.get_rank(), 2, torch.device("cpu"))
    for call in (
        lambda: distclip.clip_grad_norm_(layer, 1),
        lambda: distclip.clip_grad_norm_(layer.parameters(), 1),
        lambda: distclip.GradientClipper(1)(layer),
        *[Clipper(layer, rule).clip for rule in (1, "ZClip", "SkipSpikes", "AdaGC", "Chain(Value(9), Norm(1))")],
    ):
        with pytest.raises(ValueError, match=r"topology=distclip.Topology\(pipeline=group\)"):
            call()
    for rule in ("Value(9)", "Norm(None)", "AGC(99)"):
        assert not Clipper(layer, rule).clip().clipped
    assert distclip.total_grad_norm(layer) == distclip.clip_grad_norm_(layer, torch.inf) == 2
    assert "Topology(pipeline=" in str(distclip.audit(layer))
    assert distclip.clip_grad_norm_(layer, 9, topology=Topology()) == 2
    assert distclip.clip_grad_norm_(layer, 9, topology=Topology(stage.group or dist.group.WORLD)) == 8**0.5


@on_ranks(2)
def test_the_heap_is_searched_once_for_a_model_and_a_stage_that_is_gone_does_not_count():
    layer = with_gradients(nn.Linear(4, 1, bias=False))
    gc.disable()
    garbage = [PipelineStage(layer, dist.get_rank(), 2, torch.device("cpu"))]
    garbage.append(garbage)
    del garbage
    assert distclip.clip_grad_norm_(layer, 9) == 2
    gc.get_objects = None
    assert distclip.clip_grad_norm_(layer, 9) == 2


def _second_rank_is_told(make, words):
    """Rank 0 comes first, and is left in its collective."""
    clipper = make(dist.get_rank())
    if dist.get_rank() == 0:
        dist.all_reduce = lambda *_: (dist.barrier(), dist.barrier(), os._exit(0))
        clipper.clip()
    dist.barrier()
    with pytest.raises(ValueError, match=words):
        clipper.clip()
    dist.barrier()


def _sharded(rule=1, **options):
    model = fsdp2(mlp())
    loss(model, batch(0, 0)).backward()
    return Clipper(model, rule, **options)


def _history_on_one(rank):
    return _sharded(history=5 * (rank == 0))


def _other_rule(rank):
    return _sharded("AGC(0.1)" if rank else 1)


def _stages_with_one_name(rank):
    return Clipper(with_gradients(nn.Linear(2, 2)), "AdaGC", topology=Topology(dist.group.WORLD))


def _experts_with_one_name(rank):
    expert = with_gradients(nn.Linear(2, 2))
    return Clipper(expert, "AdaGC", topology=Topology(splits=[Split(expert, dist.group.WORLD)]))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (_history_on_one, "`history` or a `record`"),
        (_other_rule, r"`rule`s are AGC.* and Norm"),
        (_stages_with_one_name, "both called weight"),
        (_experts_with_one_name, "both called weight"),
    ],
)
def test_ranks_that_were_set_up_differently_get_an_error_that_names_the_setting(make, words):
    run(2, _second_rank_is_told, make, words, dying=[0], seconds=60)


@on_ranks(2)
def test_limits_a_stages_own_history_and_tied_names_may_differ():
    rank, world = dist.get_rank(), dist.group.WORLD
    assert _sharded(1 + rank, history=1 + rank).clip().finite
    stage = nn.ModuleDict({f"own{rank}": nn.Linear(1, 4, bias=False), "tied": nn.Linear(1, 8, bias=False)})
    topology = Topology(world, duplicates=stage["tied"] if rank else ())
    for rule, history in [(99, rank), ("ZClip" if rank else 99, 0), ("AdaGC", 0)]:
        assert Clipper(with_gradients(stage), rule, topology=topology, history=history).clip().total_norm == 4


@on_ranks(1)
def test_a_window_that_does_not_fit_is_named():
    clipper = Clipper(with_gradients(nn.Linear(1, 1)), distclip.AutoClip(window=10**9 - 1))
    resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
    with pytest.raises(ValueError, match="pass a shorter window"):
        clipper.clip()


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket", "https://example.org/run", Path("s3://bucket/run")])
def test_a_url_is_no_folder_for_a_record(url):
    with pytest.raises(ValueError, match="is a URL"):
        Clipper([], 1, record=url)
