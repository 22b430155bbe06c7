"""The two-way transformer of SAM's mask decoder, in which prompt tokens and image tokens attend to each other."""

from torch import Tensor, nn

EMBEDDING_DIM = 256
NUM_HEADS = 8


class Attention(nn.Module):
    def __init__(self, internal_dim: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(EMBEDDING_DIM, internal_dim) for _ in range(3))
        self.out = nn.Linear(internal_dim, EMBEDDING_DIM)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
        """Attend from `queries` (B, Q, C) to `keys` and `values` (B, K, C), with an additive `bias` (B, 1, 1, K)."""
        token_count, image_token_count = sorted((queries.shape[1], keys.shape[1]))
        if token_count * NUM_HEADS < self.out.in_features < image_token_count and len(queries) == len(keys):
            if queries.shape[1] == token_count and bias is None:
                return self._attend_from_few_tokens(queries, keys, values)
            if keys.shape[1] == token_count:
                return self._attend_to_few_tokens(queries, keys, values, bias)
        query, key, value = (
            _split_heads(projection(inputs))
            for projection, inputs in ((self.query, queries), (self.key, keys), (self.value, values))
        )
        # With so few prompt tokens, explicit products with the long axis last are several times faster on a CPU
        # than scaled_dot_product_attention.
        if keys.shape[1] < queries.shape[1]:
            scores = key * key.shape[-1] ** -0.5 @ query.transpose(-1, -2)
            weights = (scores if bias is None else scores + bias.transpose(-1, -2).to(scores.dtype)).softmax(-2)
            return self.out((value.transpose(-1, -2) @ weights).flatten(1, 2).transpose(-1, -2))
        scores = query * query.shape[-1] ** -0.5 @ key.transpose(-1, -2)
        weights = (scores if bias is None else scores + bias.to(scores.dtype)).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))

    def _attend_from_few_tokens(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Apply the key and value weights to the few queries instead of the many keys. Softmax cancels the key bias."""
        query = _split_heads(self.query(queries))
        folded_query = query @ self.key.weight.unflatten(0, (NUM_HEADS, -1)) * query.shape[-1] ** -0.5
        weights = (folded_query.flatten(1, 2) @ keys.transpose(1, 2)).softmax(-1)
        pooled_values = (weights @ values).unflatten(1, (NUM_HEADS, -1))
        attended = pooled_values @ self.value.weight.unflatten(0, (NUM_HEADS, -1)).transpose(1, 2)
        return self.out(attended.transpose(1, 2).flatten(2) + self.value.bias)

    def _attend_to_few_tokens(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the query and output weights to the few keys and values instead of the many queries."""
        key, value = _split_heads(self.key(keys)), _split_heads(self.value(values))
        key = key * key.shape[-1] ** -0.5
        folded_key = key @ self.query.weight.unflatten(0, (NUM_HEADS, -1))
        offsets = key @ self.query.bias.view(NUM_HEADS, -1, 1)
        if bias is not None:
            offsets = offsets + bias.transpose(-1, -2).to(offsets.dtype)
        scores = (folded_key.flatten(1, 2) @ queries.transpose(1, 2)).unflatten(1, (NUM_HEADS, -1)) + offsets
        folded_value = value @ self.out.weight.T.unflatten(0, (NUM_HEADS, -1))
        return scores.softmax(-2).flatten(1, 2).transpose(1, 2) @ folded_value.flatten(1, 2) + self.out.bias


def _split_heads(tokens: Tensor) -> Tensor:
    """Reshape (B, N, C) to (B, NUM_HEADS, N, C / NUM_HEADS)."""
    return tokens.unflatten(-1, (NUM_HEADS, -1)).transpose(1, 2)


class TwoWayBlock(nn.Module):
    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.self_attn = Attention(EMBEDDING_DIM)
        self.cross_attn_token_to_image = Attention(EMBEDDING_DIM // 2)
        self.mlp = nn.Sequential(nn.Linear(EMBEDDING_DIM, 2048), nn.ReLU(), nn.Linear(2048, EMBEDDING_DIM))
        self.cross_attn_image_to_token = Attention(EMBEDDING_DIM // 2)
        self.norms = nn.ModuleList(nn.LayerNorm(EMBEDDING_DIM) for _ in range(4))

    def forward(
        self, tokens: Tensor, image_tokens: Tensor, input_tokens: Tensor, image_positions: Tensor, padding_bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `tokens` and `image_tokens`.

        Args:
            tokens: (B, N, C) output and prompt tokens.
            image_tokens: (B, H * W, C).
            input_tokens: (B, N, C) tokens before the first block, used as their positional encoding.
            image_positions: (H * W, C) positional encoding of the image tokens.
            padding_bias: (B, 1, 1, N) attention bias that masks padding tokens.
        """
        if self.is_first:
            tokens = self.self_attn(tokens, tokens, tokens, padding_bias)
        else:
            tokens = tokens + self.self_attn(tokens + input_tokens, tokens + input_tokens, tokens, padding_bias)
        tokens = self.norms[0](tokens)
        image_keys = image_tokens + image_positions.to(image_tokens.dtype)
        tokens = self.norms[1](tokens + self.cross_attn_token_to_image(tokens + input_tokens, image_keys, image_tokens))
        tokens = self.norms[2](tokens + self.mlp(tokens))
        image_update = self.cross_attn_image_to_token(image_keys, tokens + input_tokens, tokens, padding_bias)
        return tokens, self.norms[3](image_tokens + image_update)
