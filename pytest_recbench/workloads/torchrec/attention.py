"""A sequential recommender: self-attention over each of a sample's jagged histories."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingCollection

from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.data import Batch


class SequenceAttention(nn.Module):
    """A transformer over each sparse feature, read as a history with its newest id first.

    A token made of the dense features is put before each history, and one encoder reads them all.
    The encoder's output for that token summarises the history, even an empty one.
    """

    def __init__(self, histories: EmbeddingCollection, settings: Settings) -> None:
        super().__init__()
        specs, dim = table_specs(settings), histories.embedding_dim()
        if dim % settings.attention_heads:
            raise RecbenchError(
                f"attention_heads={settings.attention_heads} must divide embedding_dim={dim}"
            )
        self._features = [feature for spec in specs for feature in spec.features]
        # A fixed window spares the step from reading the longest length back from the device.
        longest = max(spec.pooling_factor for spec in specs)
        self._window = longest * (2 if settings.bag_lengths == "ragged" else 1)
        self.histories = histories
        self.context = _mlp(settings.dense_features, *(settings.dense_layers or (2 * dim,)), dim)
        self.encoder = _Encoder(dim, self._window, settings)
        self.over = _mlp(len(self._features) * dim, *(settings.over_layers or (4 * dim,)), 1)

    def forward(self, batch: Batch) -> Any:
        histories = self.histories(batch.sparse_features)
        context = self.context(batch.dense_features)
        tokens, lengths = _pad(histories, self._features, self._window)
        return self.over(self.encoder(context, tokens, lengths)).squeeze(-1)


def _mlp(*sizes: int) -> nn.Module:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


@torch.fx.wrap
def _pad(histories: Any, features: list[str], window: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Pad or cut each history to `window`. Return tokens and lengths, by sample and feature."""
    jagged = [histories[feature] for feature in features]
    tokens = [
        torch.ops.fbgemm.jagged_to_padded_dense(one.values(), [one.offsets()], [window])
        for one in jagged
    ]
    return torch.stack(tokens, dim=1), torch.stack([one.lengths() for one in jagged], dim=1)


class _Encoder(nn.Module):
    def __init__(self, dim: int, window: int, settings: Settings) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(1 + window, dim) / dim)
        self.blocks = nn.ModuleList(
            _Block(dim, settings.attention_heads) for _ in range(settings.attention_layers)
        )

    def forward(
        self, context: torch.Tensor, tokens: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        samples, features, _, dim = tokens.shape
        first = context[:, None, None].expand(samples, features, 1, dim)
        tokens = torch.cat([first, tokens], dim=2).flatten(0, 1) + self.positions
        places = torch.arange(tokens.size(1), device=tokens.device)
        present = places <= lengths.reshape(-1, 1, 1, 1)
        for block in self.blocks:
            tokens = block(tokens, present)
        return tokens[:, 0].reshape(samples, features * dim)


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.mix = nn.Linear(dim, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), _mlp(dim, dim, dim))

    def forward(self, tokens: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        by_head = self.project(tokens).unflatten(2, (3 * self.heads, -1)).transpose(1, 2)
        query, key, value = by_head.chunk(3, dim=1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, present)
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = tokens + self.feed_forward(tokens)
        return result
