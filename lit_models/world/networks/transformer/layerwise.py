"""A whole clip in one pass: its clean and its noisy copy go through each block together.

Linear layers see all tokens at once, and only attention is split into chunks. A clean chunk attends to itself and its
window, and a noisy chunk to itself and the clean window before it. This needs no mask, so flash attention can run.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...batch import Controls
from ..interface import ClipLayout
from .positions import Projections, attend, rotate, token_mask, transform, without_padding


class ClipAttention(NamedTuple):
    """Self-attention over a whole clip, with the position encodings and masks that all layers share.

    Attributes:
        layout: The frames' order.
        rotations: RoPE for each token, [tokens,1,d/2]. It is relative, so times can count from the clip's start.
        cameras: PRoPE for each frame, centred on its own chunk. None without cameras.
        remembered: For each chunk, the inverse projections of its window, centred on that chunk.
        masks: For each chunk, an attention mask that hides its padding, or None.
        noisy_only: Whether the clean frames give only keys and values, as in the last layer.
    """

    layout: ClipLayout
    rotations: Tensor
    cameras: Projections | None
    remembered: list[Tensor]
    masks: list[Tensor | None]
    noisy_only: bool = False

    @classmethod
    def of(cls, layout: ClipLayout, rotations: Tensor, controls: Controls, prope: bool) -> Self:
        """Build the attention from the whole clip's `rotations` [T,n,1,d/2] and `controls`."""
        matrices = []
        inverses = []
        remembered = []
        masks = []
        per_frame = rotations.shape[1]
        for number, chunk in enumerate(layout.chunks):
            start = layout.chunks[layout.earliest_seen(number)].start
            cached = chunk.start - start
            real = controls.frames(chunk).frame_mask
            masks.append(token_mask(without_padding(real), cached, per_frame))
            if prope and controls.w2c is not None and controls.intrinsic is not None:
                seen = Projections.of(
                    controls.w2c[:, start : chunk.stop], controls.intrinsic[:, start : chunk.stop], cached
                )
                matrices.append(seen.matrix[:, cached:])
                inverses.append(seen.inverse[:, cached:])
                remembered.append(seen.inverse[:, :cached])
        cameras = None
        if matrices:
            cameras = Projections(layout.both(torch.cat(matrices, 1)), layout.both(torch.cat(inverses, 1)))
        return cls(layout, layout.both(rotations, dim=0).flatten(0, 1), cameras, remembered, masks)

    @property
    def queries(self) -> slice:
        """The frames of the pass that act as queries."""
        first = self.layout.clean.stop if self.noisy_only else 0
        return slice(first, None)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the RoPE and PRoPE attention outputs [B,tokens,D], given all frames' q, k, v [B,tokens,heads,d]."""
        rotated = torch.cat([rotate(k, self.rotations), v], dim=2)
        read = self._by_chunk(rotate(q, self.rotations), rotated).flatten(2)
        if self.cameras is None:
            return read, None
        matrix, inverse = self.cameras
        plain = torch.cat([k, v], dim=2)
        seen = self._by_chunk(transform(q, matrix.mT), transform(plain, inverse), plain)
        return read, transform(seen, matrix[:, self.queries]).flatten(2)

    def _by_chunk(self, q: Tensor, kv: Tensor, unprojected: Tensor | None = None) -> Tensor:
        """Attend chunk by chunk. `kv` has the key heads, then the value heads. Windows use `unprojected`, if given."""
        layout = self.layout
        numbers = self.layout.numbers()
        frames = [layout.chunks[number].stop - layout.chunks[number].start for number in numbers]
        # Split instead of slicing: each slice's gradient is as large as the whole clip, and a split makes just one.
        sizes = [count * q.shape[1] // sum(frames) for count in frames]
        queries = q.split(sizes, dim=1)
        own = kv.split(sizes, dim=1)
        clean = own if unprojected is None else unprojected.split(sizes, dim=1)

        def window(number: int) -> Sequence[Tensor]:
            chunks = clean[layout.earliest_seen(number) : number]
            if unprojected is None or not chunks:
                return chunks
            return [transform(torch.cat(chunks, 1), self.remembered[number])]

        reads = {}
        first = len(layout.chunks) - 1 if self.noisy_only else 0
        for number in sorted(set(numbers[first:])):
            places = [place for place in range(first, len(numbers)) if numbers[place] == number]
            # The order of keys does not matter, so a chunk's two copies share one tensor with the window between them.
            first_copy, *second_copy = places
            parts = [own[first_copy], *window(number), *(own[place] for place in second_copy)]
            shared = torch.cat([part.transpose(1, 2) for part in parts], dim=2).transpose(1, 2)
            mask = self.masks[number]
            size = sizes[first_copy]
            rolled_mask = None
            if mask is not None:  # A mask has the chunk's own keys last, and the first copy has them first.
                rolled_mask = mask.roll(size, dims=-1)
            if second_copy:
                before = shared[:, :-size]
                after = shared[:, size:]
                reads[first_copy] = _attend(queries[first_copy], before, rolled_mask)
                reads[second_copy[0]] = _attend(queries[second_copy[0]], after, mask)
            else:
                reads[first_copy] = _attend(queries[first_copy], shared, rolled_mask)
        return torch.cat([reads[place] for place in sorted(reads)], dim=1)


def _attend(q: Tensor, keys_and_values: Tensor, mask: Tensor | None) -> Tensor:
    keys, values = keys_and_values.chunk(2, dim=2)
    return attend(q, keys, values, mask)
