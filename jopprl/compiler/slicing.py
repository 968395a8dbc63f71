"""Reading, writing and reshaping along the leading axes of an array, with or without a trailing batch axis."""

from jax import Array, lax

from jopprl.compiler import in_place_updates, lowering


def get_row(x: Array, index: Array) -> Array:
    """Return `x[index]`, for a scalar `index` in [0, len(x))."""
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def update_row(table: Array, row: Array, index: Array) -> Array:
    """Return `table.at[index].set(row)`, for a scalar `index` in [0, len(table))."""
    if in_place_updates.IS_NEEDED and lowering.get_config().is_cpu:
        return in_place_updates.update_row_in_place(table, row, index)
    return lax.dynamic_update_index_in_dim(table, row, index, 0, allow_negative_indices=False)


def merge_leading_axes(x: Array, axis_count: int) -> Array:
    """Return `x` with its first `axis_count` axes flattened into one."""
    return x.reshape(-1, *x.shape[axis_count:])


def add_batch_axis(x: Array) -> Array:
    """Return `x[..., None]`, which all runs share. It is traced in a third of the time of that expression."""
    return lax.broadcast_in_dim(x, (*x.shape, 1), range(x.ndim))


def remove_batch_axis(x: Array) -> Array:
    """The inverse of `add_batch_axis`."""
    return lax.squeeze(x, (-1,))
