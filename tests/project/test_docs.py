"""Every Python block in the README and docs/ runs, given the objects that its page takes for granted."""

import inspect
import io
import os
import re
import textwrap
import warnings
from contextlib import redirect_stdout

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distclip
from manual import python_blocks
from models import FSDP1, Regression, batch, loss, mesh, mlp, wrapped
from ranks import ROOT, device, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks" / "README.md"])


def blocks(page):
    """Each block, with what the page says that it prints. torchtitan's runs in its own test."""
    return [(block, output) for block, output in python_blocks(page) if "torchtitan" not in block]


def layer():
    module = nn.Linear(2, 2, bias=False)
    module(torch.ones(2)).sum().backward()
    return module


def sharded_training(block):
    model = wrapped("fsdp2")
    loss(model, batch(0, 0)).backward()
    parts = ["first_chunk", "second_chunk", "tied_head", "column_slices", "row_slices", "my_experts"]
    return {name: layer() for name in parts} | {
        "FullyShardedDataParallel": FSDP1,
        "device": device(),
        "model": model,
        "replica": mlp(),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loss": loss(model, batch(1, 0)) if "loss" in block else None,  # It leaves the root unsharded.
        "scaler": torch.amp.GradScaler("cpu"),
        "loader": [batch(step, dist.get_rank()) for step in range(3)],
        "mesh": mesh(pp=2, dp=2) if '"pp"' in block else mesh(tp=2, ep=2),
    }


def framework_training(block):
    import accelerate
    import lightning
    import transformers

    class Task(Regression, lightning.LightningModule):
        def training_step(self, inputs):
            return self(inputs)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    names = {"lightning": lightning, "task": Task(), "loader": torch.utils.data.DataLoader(batch(0, 0))}
    if "accelerator" in block:
        accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        return names | {"accelerator": accelerator, "model": model, "optimizer": optimizer}
    settings = transformers.TrainingArguments("output", max_steps=2, use_cpu=True)
    rows = [{"inputs": row} for row in batch(0, 0)]
    return names | {"trainer": transformers.Trainer(Task(), settings, train_dataset=rows)}


def _run_page(page, folder):
    os.chdir(folder)
    given = sharded_training
    if page.name == "frameworks.md":  # One ordinary process on CPU; tests/integrations has the distributed runs.
        given = framework_training
        dist.destroy_process_group()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    warnings.filterwarnings("ignore", "This state was saved with Norm, not ZClip")  # The rules' page shows that.
    for block, output in blocks(page):
        names = {"torch": torch, "distclip": distclip} | given(block)
        with redirect_stdout(io.StringIO()) as printed:
            exec(block, names)
        if output and not (dist.is_initialized() and dist.get_rank()):
            assert printed.getvalue() == output, f"{block}\nprints\n{printed.getvalue()}"
    return len(blocks(page))


@pytest.mark.slow
@pytest.mark.preload("distclip.integrations.transformers", "distclip.integrations.lightning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    assert all(run(1 if page.name == "frameworks.md" else 4, _run_page, page, tmp_path))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_docs_cover_every_public_name():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in distclip.__all__ if not re.search(rf"`{name}[(`]", text)] == []


def test_the_wrong_norm_is_shown_as_its_example_has_it():
    shown = next(block for block, output in blocks(ROOT / "docs" / "layouts.md") if "torch sees" in output)
    assert textwrap.indent(shown, "    ") in (ROOT / "examples" / "wrong_norm.py").read_text("utf-8")


def test_every_public_name_and_member_has_a_docstring():
    public = [getattr(distclip, name) for name in distclip.__all__]
    members = [
        getattr(kind, name) for kind in public if isinstance(kind, type) for name in vars(kind) if name[0] != "_"
    ]
    documented = [item for item in members if callable(item) or isinstance(item, property)]
    assert [item for item in public + documented if not inspect.getdoc(item)] == []
