"""A `Ring` keeps a `Clipper`'s last calls on the device. A write never waits for it, so a graph can replay one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from distclip._history.snapshot import ABSENT, FIELDS, Snapshot
from distclip._kernels import is_on, refuse_capture, vector
from distclip._layout.table import ParameterTable
from distclip._torch.hooks import never_compiled
from distclip._torch.modes import lasting_tensors, memoised
from distclip._util.warnings import warn


class Ring:
    """A ring buffer with a row for each call, and a column of norms for each parameter's name.

    `ready_` comes before a call's first collective, since it may allocate, and `write_` comes after its decision.
    An *entry* is a parameter's index in the vectors that `write_` gets.
    """

    _factors_fit = True

    def __init__(self, length: int) -> None:
        self.length = length
        with lasting_tensors():
            self._tensors = {
                "row": torch.zeros(1, dtype=torch.int64, device="cpu"),
                "step": torch.zeros((), dtype=torch.float64, device="cpu"),
                "calls": torch.full((length, len(FIELDS)), ABSENT, dtype=torch.float64, device="cpu"),
                "norms": torch.zeros(length, 0, dtype=torch.float64, device="cpu"),
            }
        self._names: list[str] = []
        # For each name that the model no longer has, this is the count of calls when it left.
        self._left_at: dict[str, int] = {}
        self._count = 0
        self._seen: object = None  # `_entries` was worked out for these parameters.
        # This is the entry of each column. A column that has none gets the index after the last.
        self._entries: tuple[int, ...] = ()

    def restore_(self, snapshot: Snapshot, next_step: int) -> None:
        """Fill a new ring."""
        count = len(snapshot.calls)
        with lasting_tensors():
            self._tensors["calls"][:count] = snapshot.calls
            for key, matrix in (("norms", snapshot.matrix), ("factors", snapshot.factors)):
                if matrix is not None:
                    unused = matrix.new_full((self.length - count, matrix.shape[1]), ABSENT)
                    self._tensors[key] = torch.cat([matrix, unused])
        self._tensors["row"].fill_(count % self.length)
        self.next_step = next_step
        self._names = snapshot.names
        self._count = snapshot.forgotten + count

    @property
    def names(self) -> list[str]:
        return self._names

    @property
    def device(self) -> torch.device:
        """The parameters' device, from the first call on."""
        return self._tensors["row"].device

    @property
    def next_step(self) -> int:
        return int(self._tensors["step"])

    @next_step.setter
    def next_step(self, step: int) -> None:
        self._tensors["step"].fill_(step)

    @never_compiled
    def ready_(self, table: ParameterTable) -> bool:
        """Follow the parameters: to their device, and to their names. Tell whether they have changed."""
        if not is_on(self._tensors["row"], table.result_device()):
            refuse_capture()
            with self._allocating(len(self._names)):
                self._tensors = {key: tensor.to(table.result_device()) for key, tensor in self._tensors.items()}
        keys = table.row_keys
        seen = keys, table.named_keys()
        has_changed = seen != self._seen
        if has_changed:
            entry_of = {key: entry for entry, key in enumerate(keys)}
            self._rename_({name: entry_of[key] for key, name in table.labels().items()})
            self._seen = seen
        return has_changed

    def _rename_(self, entries: dict[str, int]) -> None:
        """A parameter that has left keeps its column until its last call has left the ring."""
        left_at = {name: self._left_at.get(name, self._count) for name in self._names if name not in entries}
        if not entries.keys() <= set(self._names):
            refuse_capture()
            left_at = {name: at for name, at in left_at.items() if self._count - at < self.length}
            old = {name: index for index, name in enumerate(self._names)}
            names = [*entries, *left_at]
            indices = tuple([old.get(name, len(old)) for name in names])
            kept = ("norms", "factors")
            with self._allocating(len(names)):
                self._tensors |= {key: _columns(self._tensors[key], indices) for key in kept if key in self._tensors}
            self._names = names
        self._left_at = left_at
        self._entries = tuple([entries.get(name, len(entries)) for name in self._names])

    @contextmanager
    def _allocating(self, columns: int) -> Iterator[None]:
        try:
            with lasting_tensors():
                yield
        except (RuntimeError, MemoryError) as error:
            raise RuntimeError(
                f"A history of {self.length:,} calls of {columns:,} parameters needs "
                f"{8 * self.length * columns / 1e9:,.1f} GB, which could not be allocated. Pass a shorter `history`; "
                "`record` keeps every step on disk."
            ) from error

    @never_compiled
    def write_(self, fields: list[Tensor | float], norms: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add a call. `fields` are a `StepRow`'s but for the step, and the vectors have a value for each entry.

        Returns:
            New tensors with what was written: all the fields, and a norm for each of `names`.
        """
        tensors = self._tensors
        row = self._tensors["row"]
        # Stacking mixed dtypes would take a launch for each.
        values = [x.double() if isinstance(x, Tensor) else vector((x,), torch.float64, row.device)[0] for x in fields]
        call = torch.stack([tensors["step"], *values])
        by_name = _columns(norms[None], self._entries)
        tensors["calls"].index_copy_(0, row, call[None])
        tensors["norms"].index_copy_(0, row, by_name)
        if factors is not None and "factors" not in tensors:
            self._add_factors_()
        if "factors" in tensors and factors is not None:
            tensors["factors"].index_copy_(0, row, _columns(factors[None], self._entries))
        elif "factors" in tensors:
            tensors["factors"].index_fill_(0, row, 1)
        row.add_(1).remainder_(self.length)
        tensors["step"].add_(1)
        self._count += 1
        return call, by_name[0]

    def _add_factors_(self) -> None:
        """The gradients have been clipped by now, so a lack of memory must not raise."""
        if self._factors_fit:
            refuse_capture()
            try:
                with self._allocating(len(self._names)):
                    self._tensors["factors"] = torch.ones_like(self._tensors["norms"])
            except RuntimeError as error:
                self._factors_fit = False
                warn(f"explain() will not list the parameters that were clipped most. {error}", RuntimeWarning)

    def snapshot(self, step: int | None = None) -> Snapshot:
        """Read all calls, or only those that `step` needs.

        Of two calls with one number, as after a rollback, the later one is kept.
        """
        tensors = self._tensors
        start = int(self._tensors["row"])
        steps = tensors["calls"][:, FIELDS["step"]]
        count = start if steps[start] == ABSENT else self.length
        wanted = min(count, 1) if step == -1 else count
        rows = torch.arange(start - wanted, start, device="cpu") % self.length
        numbers = steps[rows.to(steps.device)].cpu()
        if step is not None and step >= 0 and (numbers == step).any():
            rows = rows[numbers == step][-1:]
        elif not (numbers.diff() > 0).all():
            numbers, order = numbers.sort(stable=True)
            is_last_of_its_number = numbers.diff(append=numbers[-1:] + 1) != 0
            rows = rows[order[is_last_of_its_number].sort().values]
        calls = tensors["calls"][rows.to(steps.device)].cpu()
        forgotten = max(0, self._count - count)
        return Snapshot(calls, self._names, rows, tensors["norms"], tensors.get("factors"), forgotten)


def _columns(matrix: Tensor, indices: tuple[int, ...]) -> Tensor:
    """Return a new matrix of these columns. The index after the last stands for one that is absent."""
    if _is_identity(indices) and len(indices) == matrix.shape[1]:
        return matrix.clone()
    padded = torch.nn.functional.pad(matrix, (0, 1), value=ABSENT)
    return padded.index_select(1, vector(indices, torch.int64, matrix.device))


@memoised
def _is_identity(indices: tuple[int, ...]) -> bool:
    return indices == tuple(range(len(indices)))
