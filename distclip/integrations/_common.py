"""What the integrations share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from distclip import Clipper, Rule, Topology
from distclip._layout.arguments import Source, whole_number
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


class ClipperWithin(Clipper):
    """A `Clipper` whose bare parameters lie within known models, which give them names and let `by_rank` watch."""

    def __init__(self, models: list[nn.Module], parameters: list[Source], rule: Rule | str, **options: Any) -> None:
        self._models = models
        super().__init__(parameters, rule, **options)
        topology = self._topology
        if topology is not None and (topology._pipeline or topology._private) and self.rule.initial_tensor_state():
            raise ValueError(
                f"{self.rule} keeps state for each tensor, which differs between stages and experts, and this "
                "framework saves only one rank's. Use a plain Clipper, and save it with torch.distributed.checkpoint."
            )


class LateClipper(ClipperWithin):
    """A `Clipper` that is made, and may load its state, before the framework has built and wrapped the model."""

    def __init__(self, rule: Rule | str, **options: Any) -> None:
        super().__init__([], [], rule, **options)

    def _aim_at(self, model: nn.Module, part: list[Source] | None = None) -> None:
        """Clip `model`, or only `part` of it. A rule or a topology speaks of the whole model either way."""
        self._set_parameters([model], [model] if part is None else part)

    def _number_next(self, step: int) -> None:
        if self.history is not None:
            self.history.next_step = step

    def _restart(self, options: Mapping[str, Any]) -> None:
        """Forget the last run. A state that has been loaded since is for the next one, and stays."""
        state, history = self._state, self._history
        vars(self).update(vars(LateClipper(self.rule, **options)))
        if history is not None:  # The user may hold it.
            vars(history).update(vars(self._history))
            self._history = history
        if state is not None and state.is_loaded:
            self._state = state
