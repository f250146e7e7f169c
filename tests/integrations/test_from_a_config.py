"""Rules from the frameworks' own configuration, a change of rule in the middle of a run, and the layers' norms."""

import math
import os
import sys
import warnings

import cases
import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distclip import Norm
from distclip.integrations.lightning import ClipCallback
from models import batch, loss, mlp
from oracle import norm_of
from ranks import on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.preload("distclip.integrations.lightning")]
QUIET = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
CONFIG = """
trainer:
  accelerator: cpu
  max_steps: 1
  barebones: true
  callbacks:
    - class_path: distclip.integrations.lightning.ClipCallback
      init_args:
        rule: "Chain(SkipSpikes(), Groups({'head': ('net.4.*', Norm(0.01))}, rest=0.02))"
      dict_kwargs:
        history: 1e3
"""


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, step):
        return loss(self.net, batch(int(step), 0))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(8))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def alone(folder):
    """One ordinary process, as a user starts it."""
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.chdir(folder)


@on_ranks(1, CUDA_VISIBLE_DEVICES="")
def test_lightning_cli_builds_the_rule_from_yaml(tmp_path):
    alone(tmp_path)
    (tmp_path / "config.yaml").write_text(CONFIG, "utf-8")
    sys.argv[1:] = ["fit", "--config", "config.yaml"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning|jsonargparse")
        cli = LightningCLI(Task, save_config_callback=None, seed_everything_default=False)
    moves = [new.detach() - old.detach() for new, old in zip(cli.model.parameters(), mlp().parameters(), strict=True)]
    assert [norm_of(moves[:-2]), norm_of(moves[-2:])] == pytest.approx([0.02, 0.01], rel=1e-3)
    assert cli.trainer.callbacks[0].history.next_step == 1


@on_ranks(1, CUDA_VISIBLE_DEVICES="")
def test_lightning_logs_each_layers_norm_to_tensorboard(tmp_path):
    alone(tmp_path)
    callback, logger = ClipCallback("0.1", log_depth=2), TensorBoardLogger(tmp_path)
    trainer = lightning.Trainer(max_steps=4, log_every_n_steps=2, logger=logger, callbacks=[callback], **QUIET)
    trainer.fit(Task())
    events = EventAccumulator(logger.log_dir).Reload()
    layers = [tag for tag in events.Tags()["scalars"] if tag.startswith("clip/norm/")]
    assert layers == [f"clip/norm/net.{place}" for place in (0, 2, 3, 4)]
    cases.assert_layers_add_up(events, layers, [1, 3])


@on_ranks(1, CUDA_VISIBLE_DEVICES="")
def test_lightning_resumes_with_another_rule(tmp_path):
    alone(tmp_path)
    first = lightning.Trainer(max_steps=2, logger=False, callbacks=[ClipCallback("SkipSpikes(above=1e-9)")], **QUIET)
    first.fit(Task())
    first.save_checkpoint("saved.ckpt")
    callback = ClipCallback("AutoClip(0)")
    with pytest.warns(UserWarning) as heard:
        lightning.Trainer(max_steps=3, logger=False, callbacks=[callback], **QUIET).fit(Task(), ckpt_path="saved.ckpt")
    state = callback.state_dict()["clippers"][0]
    assert sum("saved with SkipSpikes" in str(each.message) for each in heard) == 1
    assert state["skipped"] == 2 and state["history"].count_nonzero() == 1


def test_loading_drops_the_clippers_of_optimizers_that_the_checkpoint_lacks():
    callback = ClipCallback(Norm(1))
    (state,) = callback.state_dict()["clippers"]
    callback.load_state_dict({"clippers": [state, state | {"skipped": torch.tensor(5)}]})
    assert [clipper.skipped_steps for clipper in callback.clippers] == [0, 5]
    callback.load_state_dict({"clippers": [state]})
    assert len(callback.clippers) == len(callback.state_dict()["clippers"]) == 1


def test_a_misplaced_setting_and_a_bad_depth_are_refused():
    with pytest.raises(AttributeError, match="its rule"):
        ClipCallback(Norm(1)).max_norm = 0.1
    for depth, error in [(0, ValueError), (True, TypeError), (math.pi, TypeError)]:
        with pytest.raises(error, match="log_depth"):
            ClipCallback(Norm(1), log_depth=depth)
