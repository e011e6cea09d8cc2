"""The reference for blocks: a table of tokens for each key head."""

import jax
import jax.numpy as jnp


def token_table(
    indices: jax.Array,
    last_keys: jax.Array | None,
    queries: int,
    keys: int,
    block_size: tuple[int, int],
    runs: int = 1,
) -> jax.Array:
    """`[..., key_heads, queries, slots * key_block]`, from `[..., query_blocks, key_heads, slots]`.

    `last_keys`, `[..., query_blocks]`, is the last key that each block's first query may see. The
    queries are `runs` equal runs, each of which begins a new block.
    """
    (query_block, key_block), (*batch, blocks, heads, slots) = block_size, indices.shape
    query, length = jnp.arange(queries, dtype=jnp.int32), jax.core.max_dim(queries // runs, 1)
    block = query // length * (blocks // runs) + query % length // query_block
    listed = jnp.take(indices, block, -3).swapaxes(-3, -2)[..., None]
    offsets = jax.lax.broadcasted_iota(jnp.int32, (*listed.shape[:-1], key_block), listed.ndim - 1)
    is_block = (listed >= 0) & (listed < -(-keys // key_block))
    table = jnp.where(is_block, listed * key_block + offsets, -1)
    table = table.reshape(*batch, heads, queries, slots * key_block)
    if last_keys is None:
        return table
    places = jax.lax.expand_dims(query % length % query_block, range(last_keys.ndim - 1))
    last = jnp.take(last_keys, block, -1) + places
    return jnp.where(table <= last[..., None, :, None], table, -1)
