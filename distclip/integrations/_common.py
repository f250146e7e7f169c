"""What the integrations share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from distclip import Clipper, Rule, Topology
from distclip._pickles import old_names_of
from distclip._util.arguments import whole_number
from distclip.integrations._releases import release_of


def refuse_hidden_tensor_parallelism(models: Iterable[nn.Module], topology: Topology | None) -> None:
    if not (5, 1) <= release_of("transformers") <= (5, 15) or (topology is not None and topology._splits):
        return
    if any((vars(module).get("_tp_size") or 1) > 1 for model in models for module in model.modules()):
        raise ValueError(
            "The tensor parallelism of transformers 5.1 to 5.15 leaves plain tensors that do not show their cuts, so "
            "each rank would clip by a norm of its own. Upgrade transformers, or declare the cuts by passing "
            "topology=Topology(splits=[...]) to attach, AcceleratorClipper or ClipCallback."
        )


def with_history_for(log_depth: int | None, options: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """Check a `log_depth`. The layers' norms come from the history, which need hold only the last step."""
    if log_depth is None:
        return None, options
    has_one = options.get("record") is not None or whole_number("history", options.get("history", 0)) != 0
    return whole_number("log_depth", log_depth, 1), options if has_one else options | {"history": 1}


def metrics_to_log(clipper: Clipper, log_depth: int | None) -> dict[str, float]:
    metrics = {f"clip/{name}": float(value) for name, value in clipper.metrics().items()}
    if log_depth is None or clipper.history is None or not metrics["clip/steps"]:
        return metrics
    return metrics | {f"clip/norm/{name}": norm for name, norm in clipper.history.norms(depth=log_depth).items()}


def new_clipper(rule: Rule | str | float, options: Mapping[str, Any]) -> Clipper:
    """One without parameters. It may load its state before the framework has built and wrapped the model."""
    clipper = Clipper([], rule, **options)
    topology = clipper._topology
    if topology is not None and (topology._pipeline or topology._private) and clipper.rule.initial_tensor_state():
        raise ValueError(
            f"{clipper.rule} keeps state for each tensor, which differs between stages and experts, and this "
            "framework saves only one rank's. Use a plain Clipper, and save it with torch.distributed.checkpoint."
        )
    return clipper


def number_next_step(clipper: Clipper, step: int) -> None:
    if clipper.history is not None:
        clipper.history.next_step = step


def restart_(clipper: Clipper, options: Mapping[str, Any]) -> None:
    """Forget the last run. A state that has been loaded since is for the next one, and stays."""
    state = clipper._state
    history = clipper._history
    Clipper.__init__(clipper, [], clipper.rule, **options)
    if history is not None:  # The user may hold it.
        vars(history).update(vars(clipper._history))
        clipper._history = history
    if state is not None and state.is_loaded:
        clipper._state = state


__getattr__ = old_names_of(__name__)
