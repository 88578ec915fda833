"""PPO with a distributed policy, on ViZDoom or Atari.

    python ppo_dist_policy.py --env-id HealthGathering --num-branches 9 --decay 8

It differs from ppo_vizdoom.py in the actor: K branches, mixed by weights that are drawn anew at every step and
that tend to a plain average as training goes on.
Source: Šlikas 2025, "Deep reinforcement learning for computer games agents' control", MSc thesis, KTU, section 3.1.1.
Shapes: T steps of N environments make a rollout; B is the size of any batch.
"""

import copy
import ctypes
import difflib
import fcntl
import importlib.metadata
import io
import itertools
import json
import math
import multiprocessing
import os
import platform
import re
import secrets
import shlex
import shutil
import signal
import string
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial, reduce
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, get_type_hints

import cv2
import gymnasium as gym
import numpy as np
import torch
import tyro
import vizdoom
import yaml
from ale_py.roms import get_all_rom_ids
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.utils.data import default_collate
from tqdm import tqdm

Count = Annotated[int, "at least 1", lambda x: x >= 1]
Natural = Annotated[int, "from 0 to 2^63", lambda x: 0 <= x <= 2**63]
Positive = Annotated[float, "finite and above 0", lambda x: 0 < x < math.inf]
Weight = Annotated[float, "finite and at least 0", lambda x: 0 <= x < math.inf]
Fraction = Annotated[float, "from 0 to 1", lambda x: 0 <= x <= 1]


@dataclass
class Args:
    """Train PPO with a distributed policy on a ViZDoom scenario or an Atari game."""

    env_id: str = "HealthGathering"  # a ViZDoom scenario, the path of your own .cfg, or an Atari game
    mouse: bool = False  # turn by a continuous angle in place of the two turn buttons
    atari_backend: Literal["envpool", "ale"] = "envpool"  # the Atari emulator
    sticky_actions: Fraction | None = None  # chance that Atari repeats an action; default: 0.25 for ALE/ ids, else 0
    episodic_life: bool = True  # a lost Atari life cuts the learner's return; scores are for whole games
    total_timesteps: Count = 1_000_000  # agent steps, rounded down to whole batches (at least one); Atari: 10M
    seed: Natural = 1  # seeds the weights, the actions and the games

    num_branches: Count = 9  # K, the number of policy branches
    decay: Weight = 8.0  # D: the higher, the sooner the random mix becomes a plain average
    branch_width: Count = 64  # hidden units in each branch

    encoder: Literal["small", "nature", "a3c"] = "small"  # the convolutional network
    layer_norm: bool = True  # normalise before every activation
    activation: Literal["relu", "leaky_relu", "elu", "selu"] = "relu"  # of every hidden layer
    center_pixels: bool = True  # standardise pixels by running statistics; otherwise divide them by 255

    num_envs: Count = 16  # games played in parallel; Atari: 32
    num_steps: Count = 128  # steps of each game in a batch; Atari: 64
    num_minibatches: Count = 8  # gradient steps in an epoch
    update_epochs: Count = 2  # passes over each batch; Atari: 3
    optimizer: Literal["muon", "adam"] = "muon"  # for the encoder's matrices; all else uses Adam
    learning_rate: Positive = 1e-3  # Adam's; Atari: 1.5e-3
    muon_lr_scale: Positive = 3.0  # Muon's learning rate, as a multiple of that; Atari: 0.7
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.97  # 0 trusts the critic after one step, 1 never does; Atari: 0.95
    value_lambda: Fraction = 0.99  # the same, for the critic's own targets; Atari: 0.95
    critic_span: Natural = 128  # steps over which the critic's trace of an episode fades; 0, as on Atari: no trace
    rewards: Literal["scaled", "clipped", "raw"] = "scaled"  # what the learner sees; reported scores are raw
    norm_adv: bool = False  # standardise each minibatch's advantages; Atari: on
    clip_coef: Positive = 0.2  # how far the probability ratio may leave 1
    anneal_clip: bool = False  # lower clip_coef linearly to 0
    clip_vloss: bool = False  # also clip the value's change to clip_coef
    value_error_cap: Positive | None = None  # cap each sample's squared value error
    ent_coef: Weight = 0.002  # weight of the entropy bonus
    vf_coef: Weight = 0.5  # weight of the value loss
    max_grad_norm: Positive = 1.0  # longer gradients are shortened to this
    target_kl: Positive | None = None  # skip a batch's remaining epochs once the policy has moved this far

    exp_name: str = Path(__file__).stem  # names this arm in folders, reports and W&B
    config: Path | None = None  # YAML file of settings; flags on the command line win
    run_dir: Path | None = None  # default: a new folder under runs/; an unfinished run there continues
    resume: Path | None = None  # continue the run in this folder with its own settings
    evaluate: Path | None = None  # score the model in this run folder, without training
    eval_episodes: Natural = 32  # episodes to score at the end; 0 skips that
    checkpoint_seconds: Weight = 120.0  # time between checkpoints
    capture_video: bool = True  # film an episode after each quarter of the run
    track: bool = True  # mirror the run in W&B: online when logged in, otherwise offline
    wandb_project_name: str = "fewframes"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team
    cuda: bool = True  # use the GPU if there is one
    bfloat16: bool = True  # run the encoder in bfloat16 if the device has it natively
    compile: bool = False  # compile the encoder, the losses and Muon, as CUDA graphs on a GPU; never yet run on one
    torch_deterministic: bool = True  # keep cuDNN to its repeatable algorithms
    num_threads: Count | None = None  # default: the cores that this process may use


ATARI_DEFAULTS = Args(
    total_timesteps=10_000_000,
    num_envs=32,
    num_steps=64,
    update_epochs=3,
    learning_rate=1.5e-3,
    muon_lr_scale=0.7,
    gae_lambda=0.95,
    value_lambda=0.95,
    critic_span=0,
    norm_adv=True,
)
ACTIVATIONS = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "elu": nn.ELU, "selu": nn.SELU}
ENCODERS = {  # the channels of each convolution, and the number of features
    "small": ((16, 32, 32), 256),
    "nature": ((32, 64, 64), 512),
    "a3c": ((16, 32), 256),
}
CONVOLUTIONS = ((2, 1), (4, 2), (3, 1))  # (kernel, stride); the first reads blocks, so in pixels it is (8, 4)


def initialized(layer: nn.Linear | nn.Conv2d | nn.ConvTranspose2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def to_blocks(frames: Tensor) -> Tensor:
    """uint8 (B, 4, 84, 84) -> (B, 64, 21, 21), channels-last: each 4x4 patch of the 4 frames becomes 64 channels.

    A 2x2 convolution of blocks is an 8x8 stride-4 convolution of pixels, in a shape that runs much faster.
    """
    rows = frames.view(torch.int32).view(-1, 4, 21, 4, 21)  # as int32, a patch's row moves in one piece
    patches = rows.transpose(2, 3).reshape(-1, 16, 441).transpose(1, 2).contiguous()
    return patches.view(torch.uint8).view(-1, 21, 21, 64).permute(0, 3, 1, 2)


class RunningMoments(nn.Module):
    """The mean of each element of all samples so far, and one standard deviation around those means."""

    def __init__(self, mean: Tensor, std: float) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(mean), nn.Buffer(torch.tensor(std))
        self.count = nn.Buffer(torch.tensor(1))  # the first guess counts as a sample, which keeps std above 0

    def observe(self, samples: Tensor) -> None:
        self.count.add_(len(samples))
        share, mean = len(samples) / self.count, samples.mean(0)
        within, between = (samples - mean).square().mean(), (mean - self.mean).square().mean()
        self.std.copy_(((1 - share) * (self.std**2 + share * between) + share * within).sqrt())
        self.mean.lerp_(mean, share)


class FlattenChannelsLast(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1).flatten(1)  # the order that they have in memory, so nothing is copied


def captured(function: Callable, enabled: bool) -> Callable:
    """Compiled, and on a GPU replayed as a CUDA graph. `function` must draw no random numbers."""
    if not enabled:
        return function
    compiled = torch.compile(function, mode="reduce-overhead")
    clone: Callable = torch.clone  # the next replay overwrites a graph's outputs
    return lambda *inputs: map_aggregate(compiled(*inputs), clone)


class Encoder(nn.Module):
    """uint8 frames (B, 4, 84, 84) -> float32 features (B, size)."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        widths, self.size = ENCODERS[args.encoder]
        self.dtype = torch.bfloat16 if args.bfloat16 else torch.float32
        self.pixels = RunningMoments(torch.zeros(1, 64, 21, 21), 255.0)
        self.layers = nn.Sequential()

        def add(name: str, layer: nn.Linear | nn.Conv2d, norm: nn.Module) -> None:
            self.layers.add_module(name, initialized(layer))
            self.layers.add_module(f"{name}_norm", norm if args.layer_norm else nn.Identity())
            self.layers.add_module(f"{name}_activation", ACTIVATIONS[args.activation](inplace=True))

        channels, side = 64, 21
        for index, (width, (kernel, stride)) in enumerate(zip(widths, CONVOLUTIONS, strict=False), 1):
            add(f"conv{index}", nn.Conv2d(channels, width, kernel, stride), nn.GroupNorm(1, width))
            channels, side = width, (side - kernel) // stride + 1
        self.layers.add_module("flatten", FlattenChannelsLast())
        add("linear", nn.Linear(channels * side * side, self.size), nn.LayerNorm(self.size))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.forward = captured(self.encode, args.compile)

    def observe(self, frames: Tensor) -> None:
        self.pixels.observe(to_blocks(frames).float())

    def standardize(self, frames: Tensor) -> Tensor:
        return to_blocks(frames).to(self.dtype).sub_(self.pixels.mean.to(self.dtype)).mul_(1 / self.pixels.std)

    def encode(self, frames: Tensor) -> Tensor:
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.layers(self.standardize(frames)).float()


class Policy:
    """A choice of buttons beside a Gaussian for each continuous control. An action is [choice, *controls]."""

    def __init__(self, outputs: Tensor, log_std: Tensor) -> None:
        logits, self.mean = outputs.split([outputs.shape[1] - len(log_std), len(log_std)], dim=1)
        self.log_probs, self.log_std = logits.log_softmax(1), log_std

    def sample(self) -> Tensor:
        gumbel = -torch.empty_like(self.log_probs).exponential_().log()
        choice = (self.log_probs + gumbel).argmax(1, keepdim=True)
        return torch.cat([choice, self.mean + self.log_std.exp() * torch.randn_like(self.mean)], dim=1)

    def log_prob(self, actions: Tensor) -> Tensor:
        deviations = (actions[:, 1:] - self.mean) / self.log_std.exp()
        gaussian = -0.5 * (deviations**2 + math.log(2 * math.pi)) - self.log_std
        return self.log_probs.gather(1, actions[:, :1].long())[:, 0] + gaussian.sum(1)

    def entropy(self) -> Tensor:
        gaussian = 0.5 * math.log(2 * math.pi * math.e) + self.log_std
        return gaussian.sum() - (self.log_probs.exp() * self.log_probs).sum(1)


class Branches(nn.Module):
    """K policy heads with a hidden layer each, run as two batched products: (B, features) -> (B, K, outputs)."""

    def __init__(self, args: Args, num_features: int, num_outputs: int) -> None:
        super().__init__()

        def stacked(rows: int, columns: int, gain: float) -> nn.Parameter:
            branches = [nn.init.orthogonal_(torch.empty(rows, columns), gain) for _ in range(args.num_branches)]
            return nn.Parameter(torch.stack(branches))

        self.hidden = stacked(args.branch_width, num_features, math.sqrt(2))
        self.hidden_bias = nn.Parameter(torch.zeros(args.num_branches * args.branch_width))
        self.norm = nn.LayerNorm(args.branch_width, elementwise_affine=False) if args.layer_norm else nn.Identity()
        self.activation = ACTIVATIONS[args.activation]()
        self.output = stacked(num_outputs, args.branch_width, 0.01)
        self.output_bias = nn.Parameter(torch.zeros(args.num_branches * num_outputs))

    def forward(self, features: Tensor) -> Tensor:
        by_branch = (len(features), len(self.hidden), -1)
        hidden = nn.functional.linear(features, self.hidden.flatten(0, 1), self.hidden_bias).view(by_branch)
        outputs = torch.einsum("bkh,koh->bko", self.activation(self.norm(hidden)), self.output)
        return outputs + self.output_bias.view(by_branch[1:])


def discounted_sums(terms: Tensor, carry: Tensor) -> Tensor:
    """sums[t] = terms[t] + carry[t] * sums[t - 1], in log2(T) rounds that each double the reach."""
    for reach in (2**power for power in range((len(terms) - 1).bit_length())):
        terms = torch.cat([terms[:reach], terms[reach:] + carry[reach:] * terms[:-reach]])
        carry = torch.cat([carry[:reach], carry[reach:] * carry[:-reach]])
    return terms


def continued_sums(terms: Tensor, carry: Tensor, carried: Tensor) -> Tensor:
    """Sums over episodes that span rollouts. Step t hands on carry[t] of its sum; the last hands it to `carried`."""
    sums = discounted_sums(torch.cat([terms[:1] + carried, terms[1:]]), carry.roll(1, 0))
    carried.copy_(carry[-1] * sums[-1])
    return sums


class Critic(nn.Module):
    """Values a step by its features plus its trace: a fading sum of the features of its episode so far.

    A trace can hold what the screen does not show, such as the health or ammunition left. A medkit or a wasted shot
    then changes the value at once, instead of a hundred steps later. The actor never sees it.
    """

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.span, self.present = args.critic_span, initialized(nn.Linear(size, 1), gain=1.0)
        if self.span:
            self.fade, self.scale = 1 - 1 / self.span, 4 / self.span  # a constant term adds up to 4 times itself
            self.summary = nn.Linear(size, 16, bias=False)
            initialized(self.summary, gain=0.1)
            self.past = nn.Sequential(initialized(nn.Linear(17, 64)), nn.ReLU(), initialized(nn.Linear(64, 1), 0.5))
            nn.init.normal_(self.past.get_parameter("0.bias"), std=0.5)  # so that the units bend at different places
            self.usual = nn.Buffer(torch.zeros(size))  # subtracted, or a trace would mostly tell the episode's age
            self.carried = nn.Buffer(torch.zeros(args.num_envs, 1 + size), persistent=False)
            self.through_time = captured(self.trace_loss, args.compile)

    def terms(self, features: Tensor) -> Tensor:
        return self.scale * nn.functional.pad(features - self.usual, (1, 0), value=1.0)  # the 1s tell the age

    def recall(self, traces: Tensor, echo: Tensor | float = 0.0) -> Tensor:
        return self.past(torch.cat([self.summary(traces[..., 1:]) + echo, 1.5 * traces[..., :1] - 3], dim=-1))[..., 0]

    @torch.no_grad()
    def judge(self, rollout: dict[str, Tensor]) -> dict[str, Tensor]:
        """The values (T, N) of a new rollout's steps and of where each led. Traces go on from the last rollout."""
        present, following = (self.present(rollout[name])[..., 0] for name in ("features", "next_features"))
        if not self.span:
            return {"values": present, "next_values": following}
        carry = self.fade * ~(rollout["terminated"] | rollout["truncated"])[..., None]
        traces = continued_sums(self.terms(rollout["features"]), carry, self.carried)
        next_values = following + self.recall(self.fade * traces + self.terms(rollout["next_features"]))
        self.usual.lerp_(rollout["features"].mean((0, 1)), 0.3)
        kept = {"present": present, "traces": traces, "carry": carry.roll(1, 0)}
        return kept | {"values": present + self.recall(traces), "next_values": next_values}

    def forward(self, features: Tensor, rollout: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        """The values of these `rows` of the flattened rollout, and the traces' own loss, which is over all rows."""
        present = self.present(features)[:, 0]
        if not self.span:
            return present, present.new_zeros(())
        rollout["present"].view(-1).index_copy_(0, rows, present.detach())
        past, loss = self.through_time(features, rollout, rows)
        return present + past, loss

    def trace_loss(self, features: Tensor, rollout: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        """The echo is 0, but its gradient takes every later error back to these rows' features, as if through time."""
        count = rollout["present"].numel()
        changes = (features - features.detach()) @ self.summary.weight.detach().T * (self.scale * count / len(rows))
        changes = changes.new_zeros(count, 16).index_copy(0, rows, changes).unflatten(0, rollout["present"].shape)
        past = self.recall(rollout["traces"], echo=discounted_sums(changes, rollout["carry"]))
        loss = 0.5 * (rollout["present"] + past - rollout["returns"]).square().mean()
        return past.detach().flatten().index_select(0, rows), loss


class Agent(nn.Module):
    def __init__(self, args: Args, num_choices: int, num_controls: int) -> None:
        super().__init__()
        self.encoder = Encoder(args)
        self.actor = Branches(args, self.encoder.size, num_choices + num_controls)
        self.critic = Critic(args, self.encoder.size)
        self.log_std = nn.Parameter(torch.zeros(num_controls))

    def forward(self, frames: Tensor, mix: Tensor | None = None) -> tuple[Policy, Tensor]:
        """`mix` (B, K) weighs the branches' logits and means. Without it, as in evaluation, they are averaged."""
        features = self.encoder(frames)
        branches = self.actor(features)
        outputs = branches.mean(1) if mix is None else (mix[:, :, None] * branches).sum(1)
        return Policy(outputs, self.log_std), features

    def draw_mix(self, count: int, sigma: float) -> Tensor:
        return (sigma * torch.randn(count, len(self.actor.hidden), device=self.log_std.device)).softmax(1)

    @torch.no_grad()
    def diversity(self, frames: Tensor) -> Tensor:
        """How far a branch's probabilities and Gaussian means lie from those of the average branch."""
        policy = Policy(self.actor(self.encoder(frames)).flatten(0, 1), self.log_std)
        points = torch.cat([policy.log_probs.exp(), policy.mean], dim=1).unflatten(0, (len(frames), -1))
        return (points - points.mean(1, keepdim=True)).norm(dim=2).mean()


def mixing_sigma(remaining: float, decay: float) -> float:
    """The spread of the mix, from 1 down to 0.1. The thesis misprints this formula: see docs/dist_policy.md."""
    return 0.9 * remaining**decay + 0.1


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised so that a matrix learns equally fast in every direction (Jordan et al. 2024).

    Unlike torch.optim.Muon it takes convolutions, and does not need bfloat16, which many CPUs lack.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, compiled: bool = False) -> None:
        super().__init__(matrices, {"lr": lr})
        self.orthogonalized = captured(orthogonalized, compiled)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 0.1)
            step = self.orthogonalized(weight.grad.lerp(momentum, 0.9).flatten(1))
            weight.sub_(step.view(weight.shape), alpha=group["lr"] * 0.2 * max(step.shape) ** 0.5)  # Adam's size


def orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz rounds, each pushing every singular value towards 1, run on the small Gram matrix alone."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    squared_norm = gram.trace() + 1e-14
    gram /= squared_norm
    for _ in range(5):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
        factors[-1].diagonal().add_(3.4445)
    return (reduce(torch.matmul, reversed(factors)) / squared_norm.sqrt()) @ matrix


def make_optimizers(args: Args, model: nn.Module, body: nn.Module, lr: float) -> dict[str, torch.optim.Optimizer]:
    """Muon for the matrices of `body`, and Adam for the rest of `model`."""
    matrices = [weight for weight in body.parameters() if weight.ndim > 1 and args.optimizer == "muon"]
    others = [weight for weight in model.parameters() if weight not in set(matrices)]
    adam = torch.optim.Adam(others, lr, eps=1e-5, fused=True)
    return {"adam": adam} | ({"muon": Muon(matrices, args.muon_lr_scale * lr, args.compile)} if matrices else {})


@contextmanager
def acting() -> Iterator[None]:
    """No gradients, and half the cores: torch's idle threads spin, which would starve the games."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # keeps the weights' bfloat16 copies until its end
            yield
    finally:
        torch.set_num_threads(threads)


def stack_steps(steps: list[dict], last_features: Tensor) -> dict[str, Tensor]:
    """Steps as (T, N, ...) tensors, with the features of what each step led to."""
    rollout = {name: column.to(last_features.device) for name, column in default_collate(steps).items()}
    following = torch.cat([rollout["features"][1:], last_features[None]])
    rollout["next_features"] = torch.where(rollout["truncated"][..., None], rollout.pop("final_features"), following)
    return rollout


@acting()
def collect(
    agent: Agent, envs: gym.vector.VectorEnv, obs: np.ndarray, frames: Tensor, sigma: float
) -> tuple[dict, np.ndarray]:
    """Play on from `obs` until `frames` is full. Returns the rollout, as (T, N, ...) tensors, and the next `obs`."""
    steps, device = [], frames.device
    for seen in frames:
        mix = agent.draw_mix(len(obs), sigma)  # kept for the update, so that PPO's ratio starts at exactly 1
        policy, features = agent(seen.copy_(torch.from_numpy(obs)), mix)
        actions = policy.sample()
        step = {"actions": actions, "log_probs": policy.log_prob(actions), "features": features, "mix": mix}
        obs, step["rewards"], step["terminated"], step["truncated"], info = envs.step(to_env(actions))
        step["final_features"] = torch.zeros_like(features)
        if (cut := step["truncated"]).any():  # `obs` already shows the next episode, so value the true last frames
            step["final_features"][cut] = agent(torch.from_numpy(info["final_obs"][cut]).to(device))[1]
        steps.append(step)
    return stack_steps(steps, agent(torch.from_numpy(obs).to(device))[1]) | {"frames": frames}, obs


class RewardTransform(nn.Module):
    """What the learner is paid. "scaled" divides by the running deviation of the discounted return."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.kind, self.gamma = args.rewards, args.gamma
        self.returns = RunningMoments(torch.zeros(()), 1.0)
        self.discounted = nn.Buffer(torch.zeros(args.num_envs), persistent=False)  # a resume starts new episodes

    def forward(self, rollout: dict[str, Tensor]) -> Tensor:
        rewards = rollout["rewards"].float()
        if self.kind != "scaled":
            return rewards.sign() if self.kind == "clipped" else rewards
        carry = self.gamma * ~(rollout["terminated"] | rollout["truncated"])
        self.returns.observe(continued_sums(rewards, carry, self.discounted).flatten())
        return rewards / self.returns.std


def estimate_advantages(rollout: dict[str, Tensor], gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation, (T, N). A death has no future; a time-out has one that we did not play."""
    errors = rollout["rewards"] + gamma * rollout["next_values"] * ~rollout["terminated"] - rollout["values"]
    carry = gamma * gae_lambda * ~(rollout["terminated"] | rollout["truncated"])
    return discounted_sums(errors.flip(0), carry.flip(0)).flip(0)


def ppo_loss(
    args: Args, policy: Policy, values: Tensor, batch: dict[str, Tensor], clip: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of one minibatch, and its diagnostics."""
    advantages, returns = batch["advantages"], batch["returns"]
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    log_ratio = policy.log_prob(batch["actions"]) - batch["log_probs"]
    ratio = log_ratio.exp()
    policy_loss = -torch.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip)).mean()

    errors = (values - returns) ** 2
    if args.clip_vloss:
        errors = errors.max((values.clamp(batch["values"] - clip, batch["values"] + clip) - returns) ** 2)
    if args.value_error_cap is not None:
        errors = errors.clamp(max=args.value_error_cap)
    value_loss, entropy = 0.5 * errors.mean(), policy.entropy().mean()

    return policy_loss + args.vf_coef * (value_loss + batch["trace_loss"]) - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": ((ratio - 1).abs() > clip).float().mean(),
    }


def minibatches(args: Args, agent: Agent, rollout: dict[str, Tensor]) -> Iterator[tuple[Policy, Tensor, dict]]:
    """One shuffled pass over the rollout: each minibatch, with the policy and values that the agent now gives it."""
    names = ("frames", "actions", "log_probs", "values", "advantages", "returns", "mix")
    order = torch.randperm(args.num_steps * args.num_envs, device=rollout["frames"].device)
    for rows in order.tensor_split(args.num_minibatches):
        batch = {name: rollout[name].flatten(0, 1).index_select(0, rows) for name in names}
        policy, features = agent(batch["frames"], batch["mix"])
        values, batch["trace_loss"] = agent.critic(features, rollout, rows)
        yield policy, values, batch


def update(args: Args, agent: Agent, optimizers: dict, rollout: dict[str, Tensor], remaining: float) -> dict:
    """Learn from one rollout; `remaining` falls from 1 to 0 over the run. Only target_kl waits for the device."""
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (remaining if args.anneal_lr else 1)
    clip = args.clip_coef * (remaining if args.anneal_clip else 1)
    parameters, history, loss_of = list(agent.parameters()), [], captured(ppo_loss, args.compile)
    before = {name: weight.detach().clone() for name, weight in agent.named_parameters() if weight.ndim > 1}
    for _ in range(args.update_epochs):
        for policy, values, batch in minibatches(args, agent, rollout):
            loss, diagnostics = loss_of(args, policy, values, batch, clip)
            agent.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            for optimizer in optimizers.values():
                optimizer.step()
            history.append({name: value.detach() for name, value in diagnostics.items()})
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break

    metrics = {name: column.mean() for name, column in default_collate(history).items()}
    for name, old in before.items():
        if (weight := agent.get_parameter(name)).grad is not None:
            ratio = (weight.detach() - old).norm() / old.norm()
            metrics["update_ratio/" + re.sub(r"layers\.|\.weight$", "", name)] = ratio.clamp(min=1e-12).log10()
    errors, returns = rollout["returns"] - rollout["values"], rollout["returns"]
    metrics["losses/explained_variance"] = 1 - errors.var(correction=0) / (returns.var(correction=0) + 1e-8)
    return metrics | {"charts/learning_rate": optimizers["adam"].param_groups[0]["lr"]}


def train(args: Args, device: torch.device) -> None:
    batch_size = args.num_envs * args.num_steps
    num_iterations = max(1, args.total_timesteps // batch_size)
    frames = allocate("a batch of frames", (args.num_steps, args.num_envs, 4, 84, 84), device)
    agent = make_agent(args).to(device)
    optimizers = make_optimizers(args, agent, agent.encoder, args.learning_rate)
    reward_transform = RewardTransform(args).to(device)
    parts = {"agent": agent, "reward_transform": reward_transform, **optimizers}

    with (
        closing(make_envs(args, args.num_envs)) as envs,
        Run(args, args.env_id, num_iterations * batch_size, parts, partial(film, args, agent)) as run,
    ):
        tqdm.write(f"{envs.unwrapped}")
        obs, _ = envs.reset(seed=derive_seed(args.seed, "train", run.step))
        for iteration in range(run.step // batch_size, num_iterations):
            remaining = 1 - iteration / num_iterations
            if args.center_pixels:  # only here, so that acting and updating see the same inputs
                agent.encoder.observe(torch.from_numpy(obs).to(device))
            sigma = mixing_sigma(remaining, args.decay)
            rollout, obs = collect(agent, envs, obs, frames, sigma)
            rollout["rewards"] = reward_transform(rollout)
            rollout |= agent.critic.judge(rollout)
            rollout["advantages"] = estimate_advantages(rollout, args.gamma, args.gae_lambda)
            rollout["returns"] = estimate_advantages(rollout, args.gamma, args.value_lambda) + rollout["values"]
            metrics = update(args, agent, optimizers, rollout, remaining)
            metrics |= {"ensemble/sigma": sigma, "ensemble/diversity": agent.diversity(frames[::32].flatten(0, 1))}
            run.log((iteration + 1) * batch_size, metrics | episode_metrics(envs))
        run.finish(evaluate(args, agent))


# ======================================================================================================================
# The algorithm ends here. Below: the environment, evaluation and video, the run folder, the command line.
# ======================================================================================================================


class DoomEnvs(gym.vector.VectorEnv):
    """Doom games stepped in parallel. A finished game restarts at once; its last frames are in info["final_obs"]."""

    TICS = 4  # in a step
    CONTROL_UNIT = 3.0  # degrees a tic for a control of 1: about the speed of a turn button
    PATIENCE = 30  # seconds that the engines have to answer, plus one for each of them

    def __init__(self, env_id: str, num_envs: int, mouse: bool = False, pinned: bool = False) -> None:
        self.env_id, self.num_envs, self.pinned = env_id, num_envs, pinned
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP, "render_fps": 35 / self.TICS}
        self.games = [load_scenario(env_id, mouse) for _ in range(num_envs)]
        self.time_limit = self.games[0].get_episode_timeout() or 126_000  # an hour, so that every episode ends
        buttons = self.games[0].get_available_buttons()
        self.choices, self.controls = button_choices(buttons), [vizdoom.is_delta_button(b) for b in buttons]
        self.single_observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.single_action_space = action_space(len(self.choices), sum(self.controls))
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.screens, self.tics = [np.empty(0)] * num_envs, [0] * num_envs
        threads = min(num_envs, 4 * torch.get_num_threads())  # more than the cores: each mostly waits for an engine
        self.pool, self.share, self.hung = ThreadPool(threads), math.ceil(num_envs / threads), False
        with tempfile.TemporaryDirectory() as scratch:
            self.each(partial(start_engine, self.games, write_launcher(Path(scratch))))

    def __str__(self) -> str:
        actions = f"{len(self.choices)} button choices, {sum(self.controls)} continuous controls"
        return f"Doom {self.env_id}: {actions}, {self.TICS} tics a step, up to {self.time_limit} tics, native reward"

    def each(self, function: Callable[[int], Any]) -> list:
        """An engine that dies in the middle of a message can block its thread for ever, so the wait has a limit."""
        work, seconds = self.pool.map_async(function, range(self.num_envs), self.share), self.PATIENCE + self.num_envs
        for _ in range(seconds):  # one at a time, so that an hour under Ctrl-Z counts as one
            try:
                return work.get(1)
            except multiprocessing.TimeoutError:
                continue
            except (vizdoom.ViZDoomErrorException, vizdoom.ViZDoomUnexpectedExitException) as error:
                fail(f"a Doom engine died: {error}")
        self.hung = True
        fail(f"a Doom engine died or hung: no answer for {seconds} s")

    def look(self, index: int) -> np.ndarray:
        if state := self.games[index].get_state():  # none after a death, whose last frames are never used
            self.screens[index] = state.screen_buffer
        return cv2.resize(cv2.cvtColor(self.screens[index], cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)

    def restart(self, index: int) -> np.ndarray:
        self.games[index].new_episode()
        self.tics[index] = 0
        return np.stack([self.look(index)] * 4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        for game, own_seed in zip(self.games, env_seeds(seed, self.num_envs), strict=True):
            game.set_seed(own_seed)
        self.obs = np.stack(self.each(self.restart))
        return self.obs, {}

    def step(self, actions: tuple[np.ndarray, np.ndarray]) -> tuple:
        buttons = self.choices[actions[0]]
        buttons[:, self.controls] *= self.CONTROL_UNIT * actions[1]
        obs = torch.empty(self.obs.shape, dtype=torch.uint8, pin_memory=self.pinned).numpy()
        obs[:, :3], final_obs = self.obs[:, 1:], np.empty_like(obs)

        def play(index: int) -> tuple[float, bool, bool]:
            game, tics = self.games[index], min(self.TICS, self.time_limit - self.tics[index])
            reward = game.make_action(buttons[index].tolist(), tics)
            self.tics[index] += tics
            obs[index, 3] = self.look(index)
            terminated = game.is_episode_finished()
            truncated = not terminated and self.tics[index] == self.time_limit
            if terminated or truncated:
                final_obs[index] = obs[index]
                obs[index] = self.restart(index)
            return reward, terminated, truncated

        rewards, terminated, truncated = map(np.array, zip(*self.each(play), strict=True))
        self.obs = obs
        return obs, rewards, terminated, truncated, {"final_obs": final_obs, "_final_obs": terminated | truncated}

    def render(self) -> tuple[np.ndarray, ...]:
        return tuple(self.screens)

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()
        if not self.hung:  # otherwise closing would hang too; the engines die with this process
            self.pool.join()
            for game in self.games:
                game.close()


def doom_scenarios() -> dict[str, Path]:
    paths = sorted(Path(vizdoom.scenarios_path).glob("*.cfg"))
    multiplayer = ("cig", "multi", "multi_duel")
    return {path.stem.title().replace("_", ""): path for path in paths if path.stem not in multiplayer}


def load_scenario(env_id: str, mouse: bool) -> vizdoom.DoomGame:
    game, path = vizdoom.DoomGame(), doom_scenarios().get(env_id, Path(env_id))
    if not game.set_config(path.read_text("utf-8-sig", errors="replace")):
        fail(f"{path} has a line that ViZDoom cannot read")
    wads = []
    for kind, default in (("scenario", ""), ("game", "freedoom2.wad")):
        if name := getattr(game, f"get_doom_{kind}_path")() or default:
            places = [Path(folder, name) for folder in (path.parent, vizdoom.scenarios_path, vizdoom.root_path)]
            wads.append(next(filter(Path.exists, places), None) or fail(f"{path} needs {name}, which is not beside it"))
            getattr(game, f"set_doom_{kind}_path")(str(wads[-1].resolve()))
    levels = [game.get_doom_map(), *["e1m1"] * (game.get_doom_map() == "map01")]  # Doom 1 names its maps differently
    found = (level for wad in wads for level in levels if holds_map(wad, level))
    game.set_doom_map(next(found, None) or fail(f"{path} has no map {levels[0]}"))  # the engine would wait for ever
    buttons = game.get_available_buttons()
    if mouse:
        turns = {vizdoom.Button.TURN_LEFT, vizdoom.Button.TURN_RIGHT, vizdoom.Button.TURN_LEFT_RIGHT_DELTA}
        if turns.isdisjoint(buttons):
            fail(f"--mouse replaces the turn buttons, and {env_id} has none")
        game.set_available_buttons([*(b for b in buttons if b not in turns), vizdoom.Button.TURN_LEFT_RIGHT_DELTA])
    if not buttons:
        fail(f"{path} has no available_buttons")
    game.set_config("screen_resolution = RES_160X120\nscreen_format = RGB24\nmode = PLAYER\nwindow_visible = false")
    game.set_config("audio_buffer_enabled = false\nautomap_buffer_enabled = false\nsound_enabled = false")
    return game


def holds_map(path: Path, level: str) -> bool:
    lump = level.upper().encode().ljust(8, b"\0")
    return path.suffix.lower() != ".wad" or lump in path.read_bytes()  # archives are taken on trust


def button_choices(buttons: list[vizdoom.Button]) -> np.ndarray:
    """A row of 0s and 1s for each choice, in which a 1 lets a continuous control act.

    Moves, turns and controls combine, never with their opposites. Other buttons go alone: an agent that can fire as it
    turns settles for spinning and spraying, and never learns to aim.
    """
    names = [button.name for button in buttons if vizdoom.is_binary_button(button)]
    controls = [[button.name] for button in buttons if vizdoom.is_delta_button(button)]
    axes = (("MOVE_FORWARD", "MOVE_BACKWARD"), ("MOVE_LEFT", "MOVE_RIGHT"), ("TURN_LEFT", "TURN_RIGHT"))
    moves = itertools.product(*controls, *(["", *(name for name in axis if name in names)] for axis in axes))
    others = [(name,) for name in names if not any(name in axis for axis in axes)]
    return np.array([[button.name in pressed for button in buttons] for pressed in [*moves, *others]], float)


def write_launcher(scratch: Path) -> Path:
    """A script that runs the engine out of the working directory, deaf to Ctrl-C, and only while we live."""
    die_with_us = "setpriv --pdeathsig KILL" if shutil.which("setpriv") else ""
    engine = f'exec {die_with_us} {shlex.quote(vizdoom.exe_path)} "$@"'
    launcher = scratch / "vizdoom"
    launcher.write_text(f'#!/bin/sh\ntrap \'\' INT TERM\ncd "$(mktemp -d "$0.XXXXXX")" || exit\n{engine}\n')
    launcher.chmod(0o700)
    return launcher


def start_engine(games: list[vizdoom.DoomGame], launcher: Path, index: int) -> None:
    game = games[index]
    game.set_vizdoom_path(str(launcher))
    game.set_doom_config_path(os.devnull)
    game.set_episode_timeout(0)  # the engine's own time-out would withhold the last frame
    game.init()
    for path in Path("/dev/shm").glob(f"ViZDoom*{game.get_instance_id()}"):
        path.unlink()  # both sides have it mapped by now, so even SIGKILL leaves nothing behind


class AtariEnvs(gym.vector.VectorEnv):
    """Whole Atari games, with raw rewards. A finished game restarts at once; its last frames are in info["final_obs"].

    Both emulators take up to 30 no-ops and press FIRE at the start, and show the brighter of a step's last 2 frames.
    """

    def __init__(self, game: str, num_envs: int, backend: str, sticky: float, max_steps: int = 27_000) -> None:
        self.game, self.num_envs, self.backend, self.sticky, self.max_steps = game, num_envs, backend, sticky, max_steps
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP, "render_fps": 15}
        self.emulator = self.make_emulator([0])
        self.num_choices = int(self.emulator.single_action_space.n)
        self.single_observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.single_action_space = action_space(self.num_choices, 0)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def __str__(self) -> str:
        actions = f"{self.num_choices} actions, sticky with probability {self.sticky}, 4 frames a step"
        return f"Atari {self.game} on {self.backend}: {actions}, whole games of up to {self.max_steps:,} steps"

    def make_emulator(self, seeds: list[int]) -> Any:
        common: dict[str, Any] = {"num_envs": len(seeds), "repeat_action_probability": self.sticky}
        common["num_threads"] = min(len(seeds), torch.get_num_threads())
        if self.backend == "ale":
            common |= {"max_num_frames_per_episode": 4 * self.max_steps, "reward_clipping": False}
            return AtariVectorEnv(atari_games()[self.game], autoreset_mode="SameStep", **common)
        import envpool

        common |= {"max_episode_steps": self.max_steps, "seed": seeds}
        return envpool.make(f"{self.game}-v5", "gymnasium", render_mode="rgb_array", **common)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        seeds = env_seeds(seed, self.num_envs)
        self.emulator = self.make_emulator(seeds)  # envpool takes its seeds only as it is built
        self.obs, info = self.emulator.reset(seed=np.array(seeds)) if self.backend == "ale" else self.emulator.reset()
        self.lives = info["lives"]
        return self.obs, {}

    def step(self, actions: tuple[np.ndarray, np.ndarray]) -> tuple:
        obs, rewards, terminated, truncated, info = self.emulator.step(actions[0])
        ended, lives, final_obs = terminated | truncated, info["lives"].copy(), info.get("final_obs", obs)
        if self.backend == "envpool" and ended.any():  # left alone, it would spend the next step on restarting
            obs = obs.copy()
            obs[ended], restarted = self.emulator.reset(np.flatnonzero(ended))
            lives[ended] = restarted["lives"]
        info = {"final_obs": final_obs, "_final_obs": ended, "life_lost": (lives < self.lives) & ~ended}
        self.obs, self.lives = obs, lives
        return obs, rewards, terminated, truncated, info

    def render(self) -> tuple[np.ndarray, ...]:
        if self.backend == "envpool":
            return tuple(self.emulator.render(env_ids=range(self.num_envs)))
        return tuple(cv2.cvtColor(stack[-1], cv2.COLOR_GRAY2RGB) for stack in self.obs)

    def close_extras(self, **kwargs: Any) -> None:
        self.emulator = None  # envpool's close() frees nothing


class EpisodicLife(RecordEpisodeStatistics):
    """The learner sees a lost life as a death. The game plays on, and its score is still recorded whole."""

    def step(self, actions: Any) -> tuple:
        obs, rewards, terminated, truncated, info = super().step(actions)
        return obs, rewards, terminated | info["life_lost"], truncated, info


def atari_games() -> dict[str, str]:
    multiplayer = ("combat", "joust", "maze_craze", "warlords")
    return {string.capwords(rom, "_").replace("_", ""): rom for rom in get_all_rom_ids() if rom not in multiplayer}


def make_atari(args: Args, num_envs: int) -> RecordEpisodeStatistics:
    envs = AtariEnvs(args.env_id, num_envs, args.atari_backend, args.sticky_actions or 0.0)
    return (EpisodicLife if args.episodic_life else RecordEpisodeStatistics)(envs, num_envs * args.num_steps)


def choose_atari(args: Args) -> None:
    if args.sticky_actions is None:
        args.sticky_actions = 0.25 if args.env_id.lower().startswith("ale/") else 0.0
    args.env_id = find_game(args.env_id, atari_games())


def make_envs(args: Args, num_envs: int) -> RecordEpisodeStatistics:
    if args.env_id in atari_games():
        return make_atari(args, num_envs)
    pinned = args.compile and torch.cuda.is_initialized()
    return RecordEpisodeStatistics(DoomEnvs(args.env_id, num_envs, args.mouse, pinned), num_envs * args.num_steps)


def find_scenario(env_id: str) -> str:
    is_file = env_id.lower().endswith(".cfg")
    return str(Path(env_id).resolve(strict=True)) if is_file else find_game(env_id, doom_scenarios())


def find_game(env_id: str, names: Iterable[str]) -> str:
    """The name that `env_id` means, whatever its case, underscores, prefix or suffix."""

    def plain(name: str) -> str:
        return re.sub(r"^ale/|^vizdoom|(noframeskip)?-v\d+$|the|[-_ ]", "", name.lower())

    known = {plain(name): name for name in names}
    if plain(env_id) not in known:
        (nearest,) = difflib.get_close_matches(plain(env_id), known, n=1, cutoff=0)
        fail(f"unknown game {env_id!r}; the nearest is {known[nearest]}")
    return known[plain(env_id)]


def action_space(num_choices: int, num_controls: int) -> gym.spaces.Tuple:
    return gym.spaces.Tuple([gym.spaces.Discrete(num_choices), gym.spaces.Box(-np.inf, np.inf, (num_controls,))])


def to_env(actions: Tensor) -> tuple[np.ndarray, np.ndarray]:
    rows = actions.cpu().numpy()
    return rows[:, 0].astype(int), rows[:, 1:]


def env_seeds(seed: int | None, num_envs: int) -> list[int]:
    return (np.random.SeedSequence(seed).generate_state(num_envs) >> 1).tolist()  # emulators take 31 bits


def derive_seed(seed: int, purpose: Literal["train", "evaluate", "film"], step: int = 0) -> int:
    """A seed unrelated to those of other runs, other purposes and other starts of this run."""
    return int(np.random.SeedSequence(seed, spawn_key=(*purpose.encode(), step)).generate_state(1, np.uint64)[0])


def make_agent(args: Args) -> Agent:
    with closing(make_envs(args, 1)) as envs:
        space: Any = envs.single_action_space
    return Agent(args, int(space[0].n), space[1].shape[0])


def make_player(agent: Agent) -> Callable[[Tensor, np.ndarray], Any]:
    """How the agent plays outside training: (observations, which of them start an episode) -> actions."""
    return lambda obs, starts: to_env(agent(obs)[0].sample())


def play(agent: Agent, envs: gym.vector.VectorEnv, seed: int) -> Generator[tuple[Tensor, dict]]:
    """Yield each observation and the info that came with it, for ever. Training's random stream is left as it was."""
    player, device = make_player(agent), next(agent.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        torch.manual_seed(seed)
        (obs, info), starts = envs.reset(seed=seed), np.ones(envs.num_envs, bool)
        while True:
            yield (seen := torch.as_tensor(obs, device=device)), info
            obs, _, _, _, info = envs.step(player(seen, starts))
            starts = info.get("_episode", np.zeros_like(starts))


def evaluate(args: Args, agent: Agent) -> dict[str, Any]:
    """Each environment plays a fixed share of the episodes, since the first to finish would be the short ones."""
    if not args.eval_episodes:
        return {}
    num_envs = min(args.eval_episodes, 16)
    owed = np.bincount(np.arange(args.eval_episodes) % num_envs)
    returns, lengths = [], []
    with (
        closing(make_envs(args, num_envs)) as envs,
        closing(play(agent, envs, derive_seed(args.seed, "evaluate"))) as steps,
    ):
        for _, info in steps:
            if "episode" in info:
                counted = info["_episode"] & (owed > 0)
                returns += info["episode"]["r"][counted].tolist()
                lengths += info["episode"]["l"][counted].tolist()
                owed -= counted
            if not owed.any():
                break
    return {"returns": returns, "lengths": lengths, "mean_return": float(np.mean(returns))}


def draw(agent: Agent, screen: np.ndarray, obs: Tensor) -> np.ndarray:
    """The RGB picture that a video shows of one step."""
    return screen


def film(args: Args, agent: Agent, path: Path) -> None:
    """Write one episode, or its first 2,000 steps, as WebM."""
    with closing(make_envs(args, 1)) as envs, closing(play(agent, envs, derive_seed(args.seed, "film"))) as steps:
        episode = itertools.takewhile(lambda step: "episode" not in step[1], itertools.islice(steps, 2000))
        pictures = [draw(agent, envs.render()[0], obs) for obs, _ in episode]  # type: ignore[index, arg-type]
    write_video(path, pictures, envs.metadata["render_fps"])


def write_video(path: Path, pictures: list[np.ndarray], fps: float) -> None:
    height, width, _ = pictures[0].shape
    with open(os.dup(2), "w") as stderr, open(os.devnull, "w") as nowhere:
        try:  # FFmpeg prints that VP8 "is not supported" as it opens the file, and then writes it
            os.dup2(nowhere.fileno(), 2)
            writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter.fourcc(*"VP80"), fps, (width, height))
        finally:
            os.dup2(stderr.fileno(), 2)
    if not writer.isOpened():
        raise OSError(f"OpenCV cannot write {path}")
    for picture in pictures:
        writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    writer.release()


def episode_metrics(envs: RecordEpisodeStatistics) -> dict[str, float]:
    """The game's own scores, for the episodes that ended since the last call."""
    returns, lengths = np.array(envs.return_queue), np.array(envs.length_queue)
    envs.return_queue.clear()
    envs.length_queue.clear()
    if not len(returns):
        return {}
    scores = {"return": returns.mean(), "return_min": returns.min(), "return_max": returns.max()}
    return {f"charts/episodic_{name}": value for name, value in (scores | {"length": lengths.mean()}).items()}


FORMAT = 1  # of the run folder
FOLDER_FLAGS = {"config", "run_dir", "resume", "evaluate"}  # these name files; all other flags are settings
FREE_SETTINGS = {  # where and how a run happens: these may change when it continues
    *("cuda", "bfloat16", "compile", "torch_deterministic", "num_threads", "checkpoint_seconds", "eval_episodes"),
    *("track", "wandb_project_name", "wandb_entity", "capture_video"),
}


class Run:
    """The run folder. `parts` are the objects with a state_dict that a checkpoint holds; "agent" is the model.

    Each logged iteration leaves a snapshot in memory. Whatever ends the `with` block, be it a signal, a dead engine
    or a loss that is not finite, that snapshot is saved: the folder always holds the end of a whole, sound iteration.
    """

    def __init__(self, args: Args, game: str, total_steps: int, parts: dict, film: Callable[[Path], None]) -> None:
        self.args, self.total_steps, self.parts, self.film = args, total_steps, parts, film
        label = re.sub(r"[^\w-]+", "_", f"{Path(game).stem[:30]}__{args.exp_name[:30]}__{args.seed}")
        self.dir = args.run_dir or Path("runs", f"{label}__{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        self.info: dict[str, Any] = {"format": FORMAT, "script": Path(__file__).stem, "id": secrets.token_hex(8)}
        self.info |= {"global_step": 0, "total_steps": total_steps, "finished": False, "seconds": 0.0, "starts": []}
        self.mirror, self.signal, self.score = Mirror(), 0, "no episode yet"

    def __enter__(self) -> Run:
        self.dir.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            self.rows = cleanup.enter_context((self.dir / "metrics.jsonl").open("ab", buffering=0))
            try:
                fcntl.flock(self.rows, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                fail(f"another process is writing {self.dir}")
            if self.rows.tell() or (self.dir / "checkpoint.pt").exists():
                self.restore(load_checkpoint(self.dir))
            self.step = self.first_step = self.info["global_step"]
            self.info["starts"].append(describe_start(self.args, next(self.parts["agent"].parameters()).device))
            self.take_snapshot()
            self.save()
            write_atomically(self.dir / "config.yaml", yaml.safe_dump(settings_of(self.args), sort_keys=False).encode())
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, self.stop))
            cleanup.callback(self.mirror.close)
            cleanup.callback(self.leave)
            print(f"Run folder: {self.dir}, at step {self.step:,} of {self.total_steps:,}", flush=True)
            if self.args.track:
                self.mirror.open(self.args, self.dir, self.info["id"])
            bar = tqdm(total=self.total_steps, initial=self.step, unit="step", unit_scale=True, disable=None)
            self.bar, self.earlier_seconds = cleanup.enter_context(bar), self.info["seconds"]
            self.started = self.printed = time.monotonic()
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self.cleanup.close()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        old, new = settings_of(Args()) | checkpoint["settings"], settings_of(self.args)
        changed = [f"{flag(k)} is {old[k]}, not {v}" for k, v in new.items() if k not in FREE_SETTINGS and v != old[k]]
        if changed:
            fail(f"{self.dir} holds a run with other settings: its {'; '.join(changed)}")
        if checkpoint["info"]["finished"]:
            print(f"{self.dir} is already finished")
            sys.exit()
        self.info = checkpoint["info"]
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        torch.set_rng_state(checkpoint["random"][0])
        if len(checkpoint["random"]) > 1 and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(checkpoint["random"][1])
        self.rows.truncate(min(self.rows.tell(), checkpoint["metrics_bytes"]))  # later steps will be played again

    def stop(self, number: int, frame: object) -> None:
        if not self.signal:  # a second signal must not interrupt the save that the first one began
            self.signal = number
            sys.exit(128 + number)

    def take_snapshot(self) -> None:
        random = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
        record = {"info": dict(self.info), "settings": settings_of(self.args), "random": random}
        self.snapshot: dict = record | {"metrics_bytes": self.rows.seek(0, os.SEEK_END)} | copy_states(self.parts)

    def save(self) -> None:
        os.fsync(self.rows.fileno())
        write_atomically(self.dir / "info.json", json.dumps(self.snapshot["info"], indent=1).encode())
        write_atomically(self.dir / "checkpoint.pt", serialize(self.snapshot))
        self.saved = time.monotonic()

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        """Record the iteration that ended at `step`; checkpoint and film when they are due."""
        now, quarter = time.monotonic(), 4 * self.step // self.total_steps
        seconds = self.earlier_seconds + now - self.started
        row = {"global_step": step, "charts/SPS": step / seconds} | {k: float(v) for k, v in metrics.items()}
        if broken := [name for name, value in row.items() if not math.isfinite(value)]:
            fail(f"{broken[0]} is not finite at step {step:,}; try a lower --learning-rate")
        line = json.dumps(row).encode() + b"\n"
        if self.rows.write(line) < len(line):
            fail(f"no space is left for {self.rows.name}")
        self.bar.update(step - self.step)
        self.step = step
        self.info |= {"global_step": step, "seconds": seconds}
        self.take_snapshot()
        if self.signal:  # Python drops an exit that is raised inside a finaliser
            sys.exit(128 + self.signal)
        if now - self.saved >= self.args.checkpoint_seconds or step == self.total_steps:
            self.save()
        self.mirror.log(row)
        if "charts/episodic_return" in row:
            self.score = f"return {row['charts/episodic_return']:,.2f}"
        self.bar.set_description_str(self.score, refresh=False)
        if self.bar.disable and (now - self.printed >= 10 or step == self.total_steps):
            speed, self.printed = (step - self.first_step) / (now - self.started), now
            left = tqdm.format_interval((self.total_steps - step) / speed)
            print(f"step {step:,} of {self.total_steps:,}, {self.score}, {speed:,.0f} steps/s, {left} left", flush=True)
        if quarter < 4 * step // self.total_steps < 4:
            self.record_video()

    def record_video(self) -> None:
        if self.args.capture_video:
            with survivable("the video"):
                path = self.dir / "videos" / f"{self.step:09d}.webm"
                path.parent.mkdir(exist_ok=True)
                write_atomically(path.with_suffix(".pt"), serialize(self.snapshot["agent"]))
                self.film(draft := path.with_stem(".draft"))
                draft.replace(path)
                self.mirror.log({"global_step": self.step, "video": path})

    def finish(self, scores: dict[str, Any]) -> None:
        self.bar.close()
        if scores:
            write_atomically(self.dir / "eval.json", json.dumps({"global_step": self.step} | scores).encode())
            print(f"Evaluation: mean return {scores['mean_return']:,.2f} over {len(scores['returns'])} episodes")
            self.mirror.log({"global_step": self.step, "eval/mean_return": scores["mean_return"]})
        self.record_video()
        self.info["finished"] = True
        self.take_snapshot()

    def leave(self) -> None:
        self.signal = self.signal or signal.SIGTERM  # we are stopping already
        self.save()
        if self.snapshot["info"]["finished"]:
            self.mirror.log_model(self.dir / "checkpoint.pt")
        else:
            command = shlex.join([sys.executable, sys.argv[0], "--resume", str(self.dir)])
            print(f"Saved at step {self.snapshot['info']['global_step']:,}. To continue: {command}", flush=True)


class Mirror:
    """The W&B copy of a run folder. Nothing that goes wrong here can stop the run."""

    run: Any = None

    def open(self, args: Args, folder: Path, run_id: str, mode: Any = None) -> None:
        with survivable(f"W&B {mode}" if mode else "W&B"):
            import wandb

            if mode:
                wandb.teardown()  # its service still holds the failed run under our id
            chosen: Any = mode or os.environ.get("WANDB_MODE")
            chosen = chosen or ("online" if wandb.login(prompt=False, verify=False) else "offline")
            if chosen == "online" and not wandb.login(prompt=False, verify=False):
                raise PermissionError("nobody is logged in")  # init would prompt
            self.wandb, settings = wandb, wandb.Settings(silent=True, console="off", init_timeout=15, finish_timeout=15)
            self.run = wandb.init(
                entity=args.wandb_entity,
                project=args.wandb_project_name,
                dir=folder,
                name=f"{args.exp_name} seed {args.seed}",
                config=settings_of(args),
                id=run_id,
                resume="allow" if chosen == "online" else None,
                mode=chosen,
                settings=settings,
            )
            self.run.define_metric("*", step_metric="global_step")
            sync = shlex.join(["wandb", "sync", str(folder / "wandb" / "latest-run")])
            print(f"W&B is offline. To upload: {sync}" if self.run.offline else f"W&B: {self.run.url or chosen}")
            self.known_step = self.run.summary.get("global_step", 0)  # offline it knows nothing, and is told all again
            rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
            videos = [{"global_step": int(path.stem), "video": path} for path in folder.glob("videos/[0-9]*.webm")]
            for row in sorted(rows + videos, key=lambda row: row["global_step"]):
                if rows and self.known_step < row["global_step"] <= rows[-1]["global_step"]:
                    self.log(row)
        if not self.run and not mode:
            self.open(args, folder, run_id, "offline")

    def log(self, row: dict[str, Any]) -> None:
        with survivable("W&B"):
            if self.run and (row["global_step"] > self.known_step or "charts/SPS" not in row):
                kinds: dict[str, Any] = {".webm": partial(self.wandb.Video, format="webm"), ".png": self.wandb.Image}
                self.run.log({k: kinds[v.suffix](str(v)) if isinstance(v, Path) else v for k, v in row.items()})

    def log_model(self, path: Path) -> None:
        with survivable("W&B"):
            if self.run:
                artifact = self.wandb.Artifact(f"model-{self.run.id}", "model")
                artifact.add_file(
                    str(path.resolve()), policy="immutable", skip_cache=True
                )  # no copy outside the run folder
                self.run.log_artifact(artifact)

    def close(self) -> None:
        with survivable("W&B"):
            if self.run:
                self.run.finish()


@contextmanager
def survivable(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        tqdm.write(f"warning: {what} failed, and the run goes on: {error}", file=sys.stderr)


def copy_states(parts: dict) -> dict[str, Any]:
    return {name: copy.deepcopy(part.state_dict()) for name, part in parts.items()}


def serialize(state: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}, which stays as it was: {error.strerror}") from error


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not read the checksums
            if archive.testzip():
                raise ValueError("wrong checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version, script = checkpoint["info"]["format"], checkpoint["info"]["script"]
    except Exception as error:
        fail(f"{path} is missing, damaged or not a checkpoint of ours ({type(error).__name__})")
    if version != FORMAT:
        fail(f"{path} has format {version}, from a newer release; this one reads format {FORMAT}")
    if script != Path(__file__).stem:
        fail(f"{path} belongs to {script}.py")
    return checkpoint


def describe_start(args: Args, device: torch.device) -> dict[str, Any]:
    git = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--exclude=*"]
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "commit": subprocess.run(git, capture_output=True, text=True).stdout.strip() if shutil.which("git") else "",
        "platform": f"{platform.platform()}, Python {platform.python_version()}",
        "device": torch.cuda.get_device_name() if device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
        "bfloat16": args.bfloat16,
        "packages": {package.name: package.version for package in importlib.metadata.distributions()},
    }


def allocate(what: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A uint8 buffer, refused at once if it cannot fit: the system would grant it now and kill the run later."""
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else ram
    if math.prod(shape) > memory:
        fail(f"{what} needs {math.prod(shape) / 1e9:,.1f} GB, and the {device.type} has {memory / 1e9:,.1f} GB")
    return torch.empty(shape, dtype=torch.uint8, device=device)


def fail(message: object) -> NoReturn:
    sys.exit(f"error: {message}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(args: Args) -> dict[str, Any]:
    return {name: value for name, value in asdict(args).items() if name not in FOLDER_FLAGS}


def config_flags(path: Path) -> list[str]:
    """A YAML file as flags, so that its values are converted and checked just as the command line's are."""
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}  # builds nothing but strings, lists and dicts
    except yaml.YAMLError as error:
        fail(f"{path} is not valid YAML: {error}")
    if not isinstance(config, dict):
        fail(f"{path} must hold lines of the form `setting: value`")
    defaults, flags = settings_of(Args()), []
    for key, value in config.items():
        name, word = key.replace("-", "_"), str(value).lower()
        if name not in defaults:
            (nearest,) = difflib.get_close_matches(name, defaults, n=1, cutoff=0)
            fail(f"unknown setting {key!r} in {path}; the nearest is {nearest}")
        if isinstance(defaults[name], bool):
            if word not in yaml.SafeLoader.bool_values:
                fail(f"{key} in {path} must be true or false, not {value!r}")
            flags.append(flag(name if yaml.SafeLoader.bool_values[word] else f"no_{name}"))
        elif isinstance(value, list):
            flags += [flag(name), *map(str, value)]
        elif defaults[name] is None and word in ("", "~", "null"):
            flags.append(f"{flag(name)}=None")
        elif isinstance(defaults[name], int) and re.fullmatch(r"\d+(\.\d+)?e\+?\d\d?", word) and float(word) % 1 == 0:
            flags.append(f"{flag(name)}={float(word):.0f}")
        else:
            flags.append(f"{flag(name)}={value}")
    return flags


def parse_args(argv: list[str], defaults: Args | None = None) -> Args:
    args = tyro.cli(Args, args=argv, default=defaults or Args())
    folder = args.resume or args.evaluate
    if sum(map(bool, (args.resume, args.evaluate, args.config or args.run_dir))) > 1:
        fail("--resume and --evaluate take everything from their folder: give one, without --config or --run-dir")
    if config := (folder / "config.yaml" if folder else args.config):
        args = tyro.cli(Args, args=config_flags(config) + argv, default=defaults or Args())
    args.run_dir = args.resume or args.run_dir
    for name, hint in get_type_hints(Args, include_extras=True).items():
        for option in (hint, *getattr(hint, "__args__", ())):
            match getattr(option, "__metadata__", ()), getattr(args, name):
                case (rule, allowed), value if value is not None and not allowed(value):
                    fail(f"{flag(name)} must be {rule}, not {value}")
    return args


def set_up_torch(args: Args) -> torch.device:
    """Seed torch, choose the device, and turn `args.bfloat16` off where it would be emulated."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.num_threads or torch.get_num_threads())
    cv2.setNumThreads(1)
    if platform.libc_ver()[0] == "glibc":  # reuse freed tensors: mapping fresh pages costs a fifth of an update
        for threshold in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(threshold, 2**28)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    if args.cuda and torch.cuda.is_available():
        args.bfloat16 &= torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.device("cuda")
    args.bfloat16 &= any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.device("cpu")


def read_args(argv: list[str]) -> Args:
    args = parse_args(argv)
    games = [*doom_scenarios(), *atari_games()]
    if args.env_id.lower().endswith(".cfg") or find_game(args.env_id, games) in doom_scenarios():
        args.env_id = find_scenario(args.env_id)
        if args.sticky_actions:
            fail(f"--sticky-actions is for Atari, and {args.env_id} is a Doom scenario")
    else:
        args = parse_args(argv, ATARI_DEFAULTS)
        choose_atari(args)
        if args.mouse:
            fail(f"--mouse is for Doom, and {args.env_id} is an Atari game")
    if args.num_minibatches > args.num_envs * args.num_steps:
        fail("--num-minibatches is more than the samples in a batch (--num-envs x --num-steps)")
    return args


def main(argv: list[str]) -> None:
    try:
        args = read_args(argv)
        device = set_up_torch(args)
        if not args.evaluate:
            return train(args, device)
        checkpoint, agent = load_checkpoint(args.evaluate), make_agent(args).to(device)
        try:
            agent.load_state_dict(checkpoint["agent"])
        except RuntimeError as error:
            fail(f"the model in {args.evaluate} does not fit these settings: {error}")
        args.eval_episodes = args.eval_episodes or Args.eval_episodes
        print(json.dumps({"global_step": checkpoint["info"]["global_step"]} | evaluate(args, agent)))
    except OSError as error:
        fail(error)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
