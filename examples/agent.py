"""A very small agent in DreamerV3's manner, and its task: move a point along a line toward zero."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIONS, MEMORY, LATENTS, CLASSES = 3, 24, 4, 4
STATE = MEMORY + LATENTS * CLASSES
EPISODES, LENGTH, HORIZON, DISCOUNT, LAMBDA = 8, 6, 4, 0.95, 0.95


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.RMSNorm(32), nn.SiLU(), nn.Linear(32, outputs))


def draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A one-hot sample, whose gradient is that of the probabilities."""
    noise = torch.empty(logits.shape).exponential_(generator=generator).log().to(logits.device)
    chances = logits.softmax(-1)
    return F.one_hot((logits - noise).argmax(-1), logits.shape[-1]) + (chances - chances.detach())


def divergence(logits: Tensor, others: Tensor) -> Tensor:
    """The KL divergence of two sets of latents. Its first nat is free."""
    return (logits.softmax(-1) * (logits.log_softmax(-1) - others.log_softmax(-1))).sum((-2, -1)).clamp(min=1).mean()


class WorldModel(nn.Module):
    """A state is a recurrent memory beside some categorical latents."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(LATENTS * CLASSES + ACTIONS, MEMORY)
        self.prior, self.posterior = mlp(MEMORY, LATENTS * CLASSES), mlp(MEMORY + 1, LATENTS * CLASSES)
        self.decoder, self.reward = mlp(STATE, 1), mlp(STATE, 1)

    def advance(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The next memory, and the logits of the latents that it predicts."""
        memory = self.cell(torch.cat([state[:, MEMORY:], action], 1), state[:, :MEMORY])
        return memory, self.prior(memory).unflatten(1, (LATENTS, CLASSES))

    def forward(
        self, places: Tensor, actions: Tensor, actor: nn.Module, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The loss on these episodes, then the states, actions and rewards that it imagines from their steps."""
        state, seen, loss = places.new_zeros(EPISODES, STATE), [], 0
        for place, action in zip(places, actions, strict=True):
            memory, prior = self.advance(state, action)
            posterior = self.posterior(torch.cat([memory, place], 1)).view_as(prior)
            seen.append(state := torch.cat([memory, draw(posterior, generator).flatten(1)], 1))
            loss = loss + F.mse_loss(self.decoder(state), place) + F.mse_loss(self.reward(state), -place.abs())
            loss = loss + divergence(posterior.detach(), prior) + 0.1 * divergence(posterior, prior.detach())
        with torch.no_grad():
            states, chosen = [torch.cat(seen)], []
            for _ in range(HORIZON):
                chosen.append(draw(actor(states[-1]), generator))
                memory, prior = self.advance(states[-1], chosen[-1])
                states.append(torch.cat([memory, draw(prior, generator).flatten(1)], 1))
            imagined = torch.stack(states)
            rewards = self.reward(imagined[1:]).squeeze(2)
        return loss / LENGTH, imagined, torch.stack(chosen), rewards


def agent() -> nn.ModuleDict:
    return nn.ModuleDict({"world model": WorldModel(), "actor": mlp(STATE, ACTIONS), "critic": mlp(STATE, 1)})


def losses(parts: nn.ModuleDict, seed: int, device: torch.device) -> dict[str, Tensor]:
    """Each part's loss on a batch of random walks. A loss gives gradients to its own part only."""
    generator = torch.Generator().manual_seed(seed)
    moves = torch.randint(ACTIONS, (LENGTH, EPISODES), generator=generator)
    places = 2 * torch.randn(EPISODES, generator=generator) + 0.5 * (moves - 1).cumsum(0)
    replay = places.unsqueeze(2).to(device), F.one_hot(moves, ACTIONS).float().to(device)
    world_loss, states, actions, rewards = parts["world model"](*replay, parts["actor"], generator)

    values = parts["critic"](states.flatten(0, 1)).view(HORIZON + 1, -1)
    with torch.no_grad():
        later = [values[-1]]
        for reward, value in zip(rewards.flip(0), values[1:].flip(0), strict=True):
            later.append(reward + DISCOUNT * value.lerp(later[-1], LAMBDA))
        returns = torch.stack(later[1:]).flip(0)
        advantages = (returns - values[:-1]) / (returns.quantile(0.95) - returns.quantile(0.05)).clamp(min=1)
    policy = parts["actor"](states[:-1].flatten(0, 1)).log_softmax(1).view_as(actions)
    entropy = -(policy.exp() * policy).sum(2)
    return {
        "world model": world_loss,
        "actor": -((policy * actions).sum(2) * advantages + 3e-4 * entropy).mean(),
        "critic": F.mse_loss(values[:-1], returns),
    }
