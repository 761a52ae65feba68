"""A mixed logit: each person's tastes are a draw from a correlated normal distribution.

A parameter vector holds one fixed coefficient, the means of the K random ones, and the lower
triangle of their covariance's Cholesky factor.
"""

import math

import torch
from torch import Tensor

LIMIT = 3.0


def bounds(coefficients: int) -> tuple[Tensor, Tensor]:
    rows, columns = torch.tril_indices(coefficients, coefficients)
    low = torch.full((1 + coefficients + len(rows),), -LIMIT, dtype=torch.float64)
    low[1 + coefficients :][rows == columns] = 0  # a column's sign isn't identified
    return low, torch.full_like(low, LIMIT)


def true_parameters(coefficients: int) -> Tensor:
    rows, columns = torch.tril_indices(coefficients, coefficients)
    factor = torch.where(rows == columns, 0.8, 0.4 * (rows - columns == 1))
    return torch.cat([torch.tensor([-1.0]), torch.linspace(1, -1, coefficients), factor]).double()


def tastes(parameters: Tensor, draws: Tensor) -> Tensor:
    """C candidates, R draws: `[C, P]`, `[C or 1, people, K, R]` -> `[C, people, 1 + K, R]`."""
    k = draws.shape[-2]
    rows, columns = torch.tril_indices(k, k, device=parameters.device)
    factor = parameters.new_zeros(len(parameters), 1 + k, k)  # the fixed one's row stays zero
    factor[:, 1 + rows, columns] = parameters[:, 1 + k :]
    return (factor[:, None] @ draws).add_(parameters[:, None, : 1 + k, None])


def negative_log_likelihood(parameters: Tensor, rivals: Tensor, draws: Tensor) -> Tensor:
    """For each candidate, per person.

    `rivals` is `[people, choices, alternatives - 1, 1 + K]`: the attributes of what was not chosen,
    less those of what was.
    """
    advantage = rivals.flatten(1, 2) @ tastes(parameters, draws)
    odds: Tensor = advantage.clamp_(max=60).exp_().unflatten(2, rivals.shape[1:3]).sum(3)
    log_probability = odds.add_(1).log_().sum(2).neg_()  # of a person's choices, for each draw
    return (log_probability.logsumexp(2) - math.log(draws.shape[-1])).mean(1).neg()


def simulate(
    people: int, choices: int, alternatives: int, coefficients: int, generator: torch.Generator
) -> Tensor:
    """Choices made with the true parameters, as `rivals`."""
    shape = (people, choices, alternatives, 1 + coefficients)
    attributes = torch.randn(shape, generator=generator).double()
    draws = torch.randn(1, people, coefficients, 1, generator=generator).double()
    own = tastes(true_parameters(coefficients)[None], draws)[0]
    gumbel = -torch.empty(shape[:3]).exponential_(generator=generator).log()
    order = ((attributes @ own[:, None])[..., 0] + gumbel).argsort(2, descending=True)
    ranked = attributes.take_along_dim(order[..., None], dim=2)
    return ranked[:, :, 1:] - ranked[:, :, :1]
