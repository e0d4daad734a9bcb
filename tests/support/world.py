"""Random world models and batches in float64, and slow, obvious versions of what they compute."""

import torch
import torch.nn.functional as F

from litloom.commands.rollout.footage import ModelFootage
from litloom.lit_models import Simulator, WorldModel, WorldTransformer
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.geometry.cameras import view_overlap


def footage_of(path):
    return ModelFootage(Simulator.from_pretrained(path, "cpu"))


def rigid(*shape, distance=1.0):
    matrices = torch.eye(4, dtype=torch.float64).repeat(*shape, 1, 1)
    skew = torch.randn(*shape, 3, 3, dtype=torch.float64)
    matrices[..., :3, :3] = torch.linalg.matrix_exp(skew - skew.mT)
    matrices[..., :3, 3] = distance * torch.randn(*shape, 3, dtype=torch.float64)
    return matrices


def random_batch(frames, size=2, labels=False):
    intrinsic = torch.eye(3, dtype=torch.float64).repeat(size, frames, 1, 1)
    intrinsic[..., [0, 1, 0, 1], [0, 1, 2, 2]] = 0.4 + 0.3 * torch.rand(size, frames, 4, dtype=torch.float64)
    return {
        "video": torch.randn(size, frames, 3, 3, 4, dtype=torch.float64),
        "action": torch.randint(81, (size, frames)) if labels else torch.randn(size, frames, 5, dtype=torch.float64),
        "w2c": rigid(size, frames),
        "intrinsic": intrinsic,
        "i2v_mask": (torch.arange(frames) > 0).expand(size, -1).double(),
    }


def random_model(batch, network=None, **settings):
    """No layer is left at zero, so that every path counts."""
    model = WorldModel(network or WorldTransformer(2, 2, 12, 16, freq_dim=8), **settings)
    model.adapt(DataSummary(InputSpec.of(batch, model.feature_names)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.double()


def _sinusoid(values, width):
    angles = values[..., None] * 10_000 ** (-torch.arange(width // 2, dtype=torch.float64) / (width // 2))
    return torch.cat([angles.cos(), angles.sin()], -1)


def _rope_matrix(position, d):
    side = 2 * (d // 6)
    blocks = []
    for place, channels in zip(position, (d - 2 * side, side, side), strict=True):
        for pair in range(channels // 2):
            angle = torch.tensor(place * 10_000 ** (-2 * pair / channels), dtype=torch.float64)
            blocks.append(torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]]))
    return torch.block_diag(*blocks)


def one_pass(network, latents, timestep, batch, source, sees):
    """The whole network on all frames at once, with explicit matrices and no cache.

    Frame i of `latents` takes the controls of the batch's frame `source[i]`, and attends to frame j
    where `sees[..., i, j]`.
    """
    b, t, c, height, width = latents.shape
    p, d = network.patch_size, network.head_dim
    padded = F.pad(latents, (0, -width % p, 0, -height % p))
    x = network.patch_embedding(padded.transpose(1, 2))
    rows, columns = x.shape[-2:]
    x, n = x.flatten(2).transpose(1, 2), rows * columns
    parts = network.condition_embedder
    e = parts["time_embedder"](_sinusoid(timestep, network.freq_dim)) + parts["action_embedder"](
        batch["action"][:, source]
    )
    e = e.repeat_interleave(n, 1)
    condition = parts["time_proj"](F.silu(e)).unflatten(-1, (6, -1))

    places = [(f, r, col) for f in range(t) for r in range(rows) for col in range(columns)]
    rope = torch.stack([_rope_matrix(place, d) for place in places]).expand(b, -1, -1, -1)
    lift = torch.eye(4, dtype=torch.float64).repeat(b, t, 1, 1)
    lift[..., :3, :3] = batch["intrinsic"][:, source]
    lift[..., :2, 2] -= 0.5
    cameras = (lift @ batch["w2c"][:, source]).repeat_interleave(n, 1)
    camera = torch.stack([torch.stack([torch.block_diag(*[m] * (d // 4)) for m in row]) for row in cameras])
    allowed = sees.expand(b, t, t).repeat_interleave(n, 1).repeat_interleave(n, 2)

    def apply(matrices, vectors):
        return torch.einsum("bnij,bnhj->bnhi", matrices, vectors)

    def attention(q, k, v):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / d**0.5
        return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~allowed[:, None], -torch.inf).softmax(-1), v)

    def norm(tokens):
        return F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6)

    for block in network.blocks:
        shift, scale, gate, shift2, scale2, gate2 = (block.scale_shift_table + condition).unbind(2)
        a, h = block.attn1, norm(x) * (1 + scale) + shift
        q, k, v = (y.unflatten(-1, (-1, d)) for y in (a.norm_q(a.to_q(h)), a.norm_k(a.to_k(h)), a.to_v(h)))
        plain = attention(apply(rope, q), apply(rope, k), v)
        inverse = torch.linalg.inv(camera)
        posed = apply(camera, attention(apply(camera.mT, q), apply(inverse, k), apply(inverse, v)))
        x = x + gate * (a.to_out(plain.flatten(2)) + a.to_out_prope(posed.flatten(2)))
        x = x + gate2 * block.ffn(norm(x) * (1 + scale2) + shift2)
    shift, scale = (network.scale_shift_table + e[:, :, None]).unbind(2)
    out = network.proj_out(norm(x) * (1 + scale) + shift).view(b, t, rows, columns, p, p, c)
    return torch.einsum("btrwpqc->btcrpwq", out).reshape(padded.shape)[..., :height, :width]


def predict_chunk(model, batch, remembered, noisy, timestep, chunk_of, target):
    """One chunk's output from one uncached pass over all earlier clean frames and itself, under the sliding mask."""
    hp = model.hparams
    own, outputs = [frame for frame, chunk in enumerate(chunk_of) if chunk == target], []
    overlap = hp.memory_selection == "overlap"
    for row in range(len(noisy)):
        sample = {key: value[row, None] for key, value in batch.items()}
        kept = retrieved(hp, sample, chunk_of, target) if overlap else range(target)
        earlier = [frame for frame, chunk in enumerate(chunk_of) if chunk in kept]
        source = earlier + own
        chunks = torch.tensor([chunk_of[frame] for frame in source])
        back = chunks[:, None] - chunks[None]
        sees = (back >= 0) & (back <= (hp.memory_window_size if hp.select_window_out_flag and not overlap else target))
        if "frame_mask" in batch:
            real = sample["frame_mask"][:, source]
            sees = sees & (real[:, None, :] | ~real[:, :, None])
        latents, times = (
            torch.cat([old[row, earlier], new[row, own]])[None]
            for old, new in zip(remembered, (noisy, timestep), strict=True)
        )
        outputs.append(one_pass(model.network, latents, times, sample, source, sees)[:, len(earlier) :])
    return torch.cat(outputs), own


def retrieved(hp, sample, chunk_of, target):
    """The first chunk, the older one whose frames 0 and size/2 overlap the target's most, and the latest."""
    w2c, intrinsic = sample["w2c"], sample["intrinsic"]
    overlap = view_overlap(w2c, intrinsic, w2c, intrinsic, hp.overlap_radius)[0, torch.tensor(chunk_of) == target]
    recent = range(max(0, target - hp.recent_chunks), target)
    starts = {chunk: chunk_of.index(chunk) for chunk in range(1, recent.start)}
    scores = {chunk: overlap[:, [start, start + hp.chunk_latent_num // 2]].mean() for chunk, start in starts.items()}
    return {*range(min(1, target)), *sorted(scores, key=lambda chunk: -scores[chunk])[:1], *recent}


def chunk_numbers(model, frames):
    hp = model.hparams
    return [
        -(-frame // hp.chunk_latent_num) if hp.lone_first_frame else frame // hp.chunk_latent_num
        for frame in range(frames)
    ]
