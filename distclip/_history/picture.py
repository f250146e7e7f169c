"""This file draws a history as a figure. Only `History.plot` imports it, since matplotlib is optional."""

from __future__ import annotations

import math
from collections import Counter

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from torch import Tensor, nn

from distclip._history.snapshot import Snapshot, medians, merged, usable
from distclip._util.wording import figure as in_words
from distclip._util.wording import spoken

_ROWS = 120  # Up to this many rows get a label each.
_FEW_ROWS = 40  # A depth with up to this many is always taken over a coarser one.
_COLUMNS = 300  # More would be thinner than two pixels, and a spike could vanish.
_ROW_INCHES = 0.16
_LABEL = 48  # A longer label loses its beginning.


def draw(snapshot: Snapshot, worst: int, depth: int | None, rule: str) -> Figure:
    steps_per_cell = math.ceil(len(snapshot.calls) / _COLUMNS)
    layers = {
        name: _ratios(norms, steps_per_cell)
        for name, norms in merged(snapshot, depth or _readable_depth(snapshot.names))
    }
    names = [*layers]
    height = max(1.5, _ROW_INCHES * min(len(names), _ROWS))
    figure = Figure(figsize=(10, height + 3), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2.2, height])
    _draw_norm(top, snapshot, rule)
    call = snapshot.call(worst)
    top.set_title(f"Worst: step {call.step:,}, norm {in_words(call.norm)}", loc="left", fontsize=10, pad=18)
    if names:
        _draw_layers(figure, bottom, names, torch.stack([*layers.values()]), steps_per_cell)

    # Calls are evenly spaced, whatever jumps their numbers make.
    steps = snapshot.field("step").long().tolist()
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    bottom.xaxis.set_major_formatter(
        FuncFormatter(lambda at, _: f"{steps[round(at)]:,}" if 0 <= round(at) < len(steps) else "")
    )
    bottom.set(xlabel="step", xlim=(-0.5, len(steps) - 0.5))
    top.tick_params(labelbottom=True)
    return figure


def _readable_depth(names: list[str]) -> int:
    """Pick the finest depth with few rows. If that leaves most of the model in one row, pick the next."""
    parts = [name.split(".") for name in names]
    for depth in range(1, max(map(len, parts), default=1)):
        rows = Counter(tuple(part[:depth]) for part in parts)
        finer_rows = {tuple(part[: depth + 1]) for part in parts}
        is_spread = 2 * max(rows.values()) <= len(names)
        if len(finer_rows) > _FEW_ROWS and is_spread:
            return depth
    return max(map(len, parts), default=1)


def _draw_norm(axes: Axes, snapshot: Snapshot, rule: str) -> None:
    norms = usable(snapshot.field("norm")).tolist()
    thresholds = usable(snapshot.field("threshold")).tolist()
    finite = snapshot.field("norm").isfinite()
    skipped = snapshot.field("skipped") != 0
    axes.plot(norms, color="#1f4e79", linewidth=1, marker="." if len(norms) < 50 else "", label="norm")
    if not all(map(math.isnan, thresholds)):
        axes.plot(thresholds, color="gray", linewidth=1, linestyle="--", label=_as_text(f"{rule}'s threshold"))
    for label, marker, color in (("clipped", "o", "darkorange"), ("skipped", "X", "crimson")):
        indices = ((snapshot.field(label) != 0) & finite).nonzero().flatten().tolist()
        if indices:
            axes.scatter(indices, [norms[at] for at in indices], 18, color, marker=marker, label=label, zorder=3)
    indices = (~finite).nonzero().flatten().tolist()
    if indices:
        label = "not finite, skipped" if skipped[indices].all() else "not finite"
        axes.vlines(indices, 0, 1, "crimson", label=label, transform=axes.get_xaxis_transform(), lw=1)
    axes.set(ylabel="gradient norm", yscale="linear" if all(map(math.isnan, norms)) else "log")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, fontsize=8, borderaxespad=0)


def _ratios(norms: Tensor, steps_per_cell: int) -> Tensor:
    """A layer's norms over their median. A cell that stands for several steps shows the largest."""
    ratios = (norms / medians(norms)).nan_to_num(0.0).clamp_min(0).where(norms.isfinite(), math.inf)
    return nn.functional.max_pool1d(ratios[None], steps_per_cell, ceil_mode=True)[0]


def _draw_layers(figure: Figure, axes: Axes, names: list[str], ratios: Tensor, steps_per_cell: int) -> None:
    tall = math.ceil(len(names) / _ROWS)
    cells = nn.functional.max_pool2d(ratios[None], (tall, 1), ceil_mode=True)[0]
    highest = max(10.0, float(cells.nan_to_num(posinf=0.0).max()))
    colors = colormaps["Blues"].with_extremes(bad="crimson")
    extent = (-0.5, cells.shape[1] * steps_per_cell - 0.5, len(cells) - 0.5, -0.5)
    image = axes.imshow(
        cells.clamp_min(1).tolist(), colors, LogNorm(1, highest), aspect="auto", interpolation="nearest", extent=extent
    )
    labels = [_as_text(_short(spoken(name))) for name in names]
    if tall > 1:
        labels = [f"{labels[at]} (+{min(tall, len(names) - at) - 1})" for at in range(0, len(names), tall)]
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    bar = axes.inset_axes((1.015, max(0.0, 1 - 16 / len(labels)), 0.02, min(1.0, 16 / len(labels))))
    legend = "times its median\n(red: not finite)" if cells.isinf().any() else "times its median"
    figure.colorbar(image, bar, label=legend)


def _short(name: str) -> str:
    return name if len(name) <= _LABEL else f"…{name[1 - _LABEL :]}"


def _as_text(label: str) -> str:
    """matplotlib reads a formula between two dollar signs."""
    return label.replace("$", r"\$")
