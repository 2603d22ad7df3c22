"""Where the examples of a batch lie, and moving tokens between the packs and one padded row for each example."""

from collections.abc import Sequence

import numpy as np
import torch

from hf_packing.core.ragged import Ints, ranges
from hf_packing.planning.like_lengths import like_lengths

#: Under ZeRO-3 and FSDP every call of a module is a collective, so the number of calls must not depend on the batch.
CALLS = 4


class Layout:
    """The first token and the length of each example, with the rows of the batch laid end to end."""

    def __init__(self, shape: tuple[int, int], starts: Ints, lengths: Ints) -> None:
        self.shape = shape
        self.starts = starts
        self.lengths = lengths

    @classmethod
    def of_segments(cls, segments: torch.Tensor) -> "Layout":
        """From the number of the example, within its row, that each token belongs to. Padding is -1."""
        numbers = segments.cpu().numpy()
        starts = np.flatnonzero(np.diff(numbers, prepend=-2))
        lengths = np.diff(starts, append=numbers.size)
        real = numbers.ravel()[starts] >= 0
        return cls(numbers.shape, starts[real], lengths[real])

    def groups(self, calls: int) -> list[Ints]:
        """Exactly ``calls`` groups of like length. If fewer would do, the shortest example is run again."""
        groups = like_lengths(self.lengths, most=calls)
        return groups + [groups[-1][-1:]] * (calls - len(groups))


def text_positions(positions: torch.Tensor) -> torch.Tensor:
    """Positions for images are (4, rows, width): those of the text, and three for the rotary embedding."""
    return positions[0] if positions.ndim == 3 else positions


def segments_of(positions: torch.Tensor, real: torch.Tensor | None = None) -> torch.Tensor:
    """An example begins where positions do not rise, and where padding begins or ends."""
    begins = torch.diff(positions, prepend=positions[:, :1] - 1) <= 0
    if real is not None:
        begins = begins | torch.diff(real, prepend=real[:, :1])
    return begins.cumsum(dim=1)


def has_restarts(positions: torch.Tensor, real: torch.Tensor | None) -> bool:
    """Whether a row holds several examples."""
    restarts = torch.diff(positions) <= 0
    return bool((restarts if real is None else restarts & real[:, 1:] & real[:, :-1]).any())


class PaddedGroups:
    """Groups of examples, each a rectangle. An example is padded on the right, with copies of its last token."""

    def __init__(self, layout: Layout, groups: Sequence[Ints]) -> None:
        self.batch_shape = layout.shape
        #: For each group, the token of the batch that stands at each place, and whether the place is not padding.
        self.tokens: list[torch.Tensor] = []
        self.real: list[torch.Tensor] = []
        way_back, offset = np.zeros(layout.shape[0] * layout.shape[1], np.int64), 0
        done = np.zeros(len(layout.lengths), bool)
        #: For each group, whether it only makes up the number of calls.
        self.is_repeat: list[bool] = []
        for members in groups:
            starts, lengths = layout.starts[members], layout.lengths[members]
            places = np.arange(lengths.max())
            self.tokens.append(torch.from_numpy(starts[:, None] + np.minimum(places, lengths[:, None] - 1)))
            self.real.append(torch.from_numpy(places < lengths[:, None]))
            self.is_repeat.append(bool(done[members[0]]))
            if not self.is_repeat[-1]:
                way_back[ranges(starts, lengths)] = ranges(offset + len(places) * np.arange(len(members)), lengths)
            done[members] = True
            offset += len(members) * len(places)
        self.shapes = [tuple(tokens.shape) for tokens in self.tokens]
        self._there = torch.cat([tokens.flatten() for tokens in self.tokens])
        self._back = torch.from_numpy(way_back)

    def read_from(self, node_of: torch.Tensor, first_token: torch.Tensor) -> None:
        """Take and give one row of nodes in place of the batch. These map tokens to nodes, and nodes to tokens."""
        self.batch_shape = (1, len(first_token))
        self._there, self._back = node_of.cpu()[self._there], self._back[first_token.cpu()]

    def holds_tokens(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.shape[:2] == self.batch_shape

    def split(self, values: torch.Tensor) -> list[torch.Tensor]:
        """From (rows, width, ...) to one (examples, length, ...) for each group."""
        self._there = self._there.to(values.device)
        parts = values.flatten(0, 1).index_select(0, self._there).split([rows * width for rows, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The reverse of ``split``."""
        values = torch.cat([part.flatten(0, 1) for part in parts])
        self._back = self._back.to(values.device)
        return values.index_select(0, self._back).unflatten(0, self.batch_shape)
