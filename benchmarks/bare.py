"""Each pipeline's update in a plain loop, without Lightning, a loader or a guard.

It shares the network, the loss and the optimiser with the module, so a ratio to it says nothing about their speed.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F

from litloom.lit_models import PPO
from litloom.lit_models.core.optimizer import MuonAdamW
from litloom.lit_models.core.precision import no_autocast
from litloom.lit_models.detector.windows import windows_of
from litloom.lit_models.detector.worst_window import classify_turns
from litloom.lit_models.memory_lm.common.batch import prepare_batch
from litloom.lit_models.ppo.rollout import collect
from litloom.lit_models.video_vae.losses import Posterior
from litloom.lit_models.video_vae.stream import Stream
from litloom.lit_models.world.objectives.passes import ClipPass


class Loop:
    """Trains a copy of a module that a trainer has set up. `prepare` does what could be done before the loop."""

    def __init__(self, module) -> None:
        # A copy of a module leaves out its optimisers' settings and its environments. With one memo for both
        # copies, the copied settings name the copied parameters.
        memo = {}
        self.module = copy.deepcopy(module, memo)
        self.config = copy.deepcopy(module.trainer.optimizers[0].config, memo)
        if isinstance(module, PPO):
            self.module.envs = copy.deepcopy(module.envs)
        self.options = self.module.options
        self.network = self.module.network
        self.optimizer = MuonAdamW(self.config)
        self.steps = 0
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.1  # It has no warm-up.

    def prepare(self, batch) -> Callable[[], None]:
        self.steps += 1
        return getattr(self, self.module.pipeline)(batch)

    def backward(self, loss: torch.Tensor) -> None:
        with no_autocast(loss.device):
            loss.backward()

    def update(self) -> None:
        with no_autocast(self.module.device):
            torch.nn.utils.clip_grad_norm_(
                self.config.network.parameters(), self.config.gradient_clip_val, foreach=True
            )
            self.optimizer.step()
            self.optimizer.zero_grad()

    def video_vae(self, batch):
        def step():
            posterior = Posterior.from_moments(self.network.encoder(batch["video"], Stream(whole=True)))
            latents = posterior.sample(torch.randn_like(posterior.mean))
            video = self.network.decoder(latents, Stream(whole=True))
            error = self.options.pixel_weight * F.mse_loss(video.float(), batch["video"])
            self.backward(error + self.options.kl_weight * posterior.kl().mean())
            self.update()

        return step

    def world(self, batch):
        world = self.module

        def draw(*shapes):
            return [torch.randn(shape, device=batch["video"].device) for shape in shapes]

        def step():
            clip = world.criterion.noised(batch, world.normalizer, draw)
            for errors in ClipPass(world.criterion, self.network, clip).errors_in_parts():
                self.backward(errors.mean())
            self.update()

        return step

    def memory_lm(self, batch):
        fresh = prepare_batch(batch, self.network.window)
        reservoir = self.module.reservoir
        size = len(fresh["start"])
        rows = reservoir.join(fresh, self.options.memory_sample_ratio, self.steps * size, 0)
        reservoir.queue.append(fresh)
        reservoir.commit(0)

        def step():
            output = self.network(**rows, store_long_term=True, in_order=True, fresh_rows=size, return_logits=False)
            self.backward(output["loss"])
            self.update()
            for bank in self.network.banks:
                bank.commit()

        return step

    def detector(self, batch):
        detector = self.module
        turns = []
        for context, response in zip(batch["context"], batch["response"], strict=True):
            turns.append(windows_of(self.network, context, response, self.options.max_tokens))
        labels = detector.labels(batch)

        def step():
            logits, _ = classify_turns(detector._classify, turns, self.network.padding_id, detector.device, False)
            losses = []
            for head_logits, head_labels in zip(logits, labels, strict=True):
                losses.append(F.cross_entropy(head_logits, head_labels, reduction="none").mean())
            self.backward(sum(losses))
            self.update()

        return step

    def ppo(self, batch):
        options = self.options
        agent = self.module

        def step():
            steps = options.n_rollout_steps // agent.envs.count
            experience, *_ = collect(self.network, agent.envs, steps, options.gamma, options.gae_lambda, agent.device)
            for (rows,) in agent.minibatches(experience):
                self.backward(agent.losses(rows, options.clip_eps)["loss"])
                self.update()

        return step

    intervention = ppo
