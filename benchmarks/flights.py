"""Flights over random maps of lakes, meadows and woods. What comes into view cannot be known, and must be invented."""

import torch
import torch.nn.functional as F

SIDE = 16
SPEED = 2
"""The pixels by which the view moves in a frame."""
MOVES = torch.tensor([[0, 1], [0, -1], [1, 0], [-1, 0]])
TURN_CHANCE = 0.4
GROUND = torch.tensor([[-0.7, -0.3, 0.5], [0.1, 0.5, -0.4], [-0.7, -0.2, -0.7]])
BORDERS = (-0.6, 0.6)
"""The heights at which one kind of ground gives way to the next."""
HOUSE = torch.tensor([0.9, -0.2, -0.4])
HOUSE_CHANCE = 0.03
SMOOTHING = 1.6


def random_maps(count: int, side: int, generator: torch.Generator) -> torch.Tensor:
    """Return maps [count,3,side,side] in [-1,1]."""
    kernel = torch.exp(-(torch.arange(-4.0, 5.0) / SMOOTHING).square() / 2)
    kernel = kernel / kernel.norm()
    height = torch.randn(count, 1, side + 8, side + 8, generator=generator)
    height = F.conv2d(F.conv2d(height, kernel.view(1, 1, -1, 1)), kernel.view(1, 1, 1, -1))
    maps = GROUND[0, :, None, None]
    for border, colour in zip(BORDERS, GROUND[1:], strict=True):
        maps = maps + (colour[:, None, None] - maps) * torch.sigmoid(8 * (height - border))
    has_house = torch.rand(count, 1, side, side, generator=generator) < HOUSE_CHANCE
    is_dry = height > BORDERS[0]
    return torch.where(has_house & is_dry, HOUSE[:, None, None], maps)


def flights(count: int, frames: int, seed: int) -> dict[str, torch.Tensor]:
    """Return a `WorldBatch` in which each clip has a new map and a new path. The pictures serve as latents."""
    generator = torch.Generator().manual_seed(seed)
    headings = torch.randint(len(MOVES), (count, frames), generator=generator)
    turns = torch.rand(count, frames, generator=generator) < TURN_CHANCE
    for frame in range(2, frames):
        headings[:, frame] = torch.where(turns[:, frame], headings[:, frame], headings[:, frame - 1])
    action = MOVES[headings]
    action[:, 0] = 0

    reach = SPEED * (frames - 1)
    maps = random_maps(count, SIDE + 2 * reach, generator)
    views = maps.unfold(2, SIDE, 1).unfold(3, SIDE, 1)
    rows, columns = (reach + SPEED * action.cumsum(dim=1)).unbind(dim=2)
    video = views[torch.arange(count)[:, None], :, rows, columns]
    is_generated = (torch.arange(frames) > 0).expand(count, -1)
    return {"video": video, "action": action.float(), "i2v_mask": is_generated}


def houses_per_frame(clips: torch.Tensor) -> float:
    """Count the pixels that are nearer to a house's colour than to any ground's."""
    colours = torch.cat([HOUSE[None], GROUND]).to(clips)
    nearest = torch.cdist(clips.movedim(2, -1).reshape(-1, 3), colours).argmin(dim=1)
    return (nearest == 0).float().mean().item() * SIDE**2


class Flights(torch.utils.data.Dataset):
    """Batches of flights, each made from its own seed."""

    def __init__(self, batches: int, batch_size: int, frames: int, first_seed: int) -> None:
        self.seeds = range(first_seed, first_seed + batches)
        self.batch_size = batch_size
        self.frames = frames

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return flights(self.batch_size, self.frames, self.seeds[index])
