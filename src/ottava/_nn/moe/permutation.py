"""Transformer Engine's functions that sort tokens by expert and back. Rows are ordered by expert, and then by token."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ottava._blocks import routing
from ottava._blocks.routing import Route
from ottava._core.tensors import COMPUTE_DTYPES, require_dense
from ottava._core.torch_internals import not_compiled
from ottava._nn import checks
from ottava._nn.moe.arguments import checked_counts, positive, require_integers, require_on, require_within

_LAST = 2**31 - 1  # A key that sorts after every expert.


@not_compiled
def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """Returns a row of `inp` for each choice of an expert, and the `row_id_map` that `moe_unpermute` takes.

    `routing_map` is a mask `[tokens, experts]`, or under `map_type="index"` the chosen experts `[tokens, k]`. With
    indices, a `num_out_tokens` of 0 means all the rows, and a smaller one than that drops the last.
    """
    checks.one_of("map_type", map_type, ("mask", "index"))
    if map_type == "mask":
        return _permuted(inp, _mask_places(inp, routing_map, num_out_tokens), int(num_out_tokens))
    require_integers("routing_map", routing_map, ndim=2)
    _check_map(inp, routing_map, num_out_tokens)
    require_within("routing_map", routing_map, -1, _LAST - 1)
    flat, height = routing_map.flatten().long(), int(num_out_tokens) or routing_map.numel()
    ranks = Route.to_places(flat.where(flat >= 0, _LAST).argsort(stable=True), len(flat)).sources
    places = ranks.where((flat >= 0) & (ranks < height), -1).view(routing_map.shape)
    return routing.dispatch(inp, Route.to_places(places, height)), places.t().flatten()


@not_compiled
def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rows that `moe_permute` gives for a mask, each row's entry of `probs`, and the `row_id_map`."""
    places = _mask_places(inp, routing_map, num_out_tokens)
    rows, row_id_map = _permuted(inp, places, int(num_out_tokens))
    return rows, _permuted_probs(probs, places, len(rows)), row_id_map


@not_compiled
def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Does what `moe_permute_with_probs` does, and pads each expert's rows with zeros to a multiple of `align_size`.

    It also returns the rows of padding before each expert, or None if there is no padding, and each expert's rows with
    its padding. The host waits for the counts, which give the size of the result.
    """
    align_size, places = positive("align_size", align_size), _mask_places(inp, routing_map, None)
    counts = checked_counts("tokens_per_expert", tokens_per_expert, places.shape[1], None, inp.device)
    padding = -counts % align_size
    given, actual, pads = torch.stack((counts, (places >= 0).sum(0), padding)).tolist()
    if given != actual:
        raise ValueError(f"tokens_per_expert is {given}, but routing_map has {actual}")
    offsets = padding.cumsum(0) - padding
    padded, height = (places + offsets.int()).where(places >= 0, -1), sum(given) + sum(pads)
    moved = _permuted(inp, padded, height)[0], _permuted_probs(probs, padded, height)
    return *moved, _row_id_map(places), offsets if any(pads) else None, counts + padding


@not_compiled
def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Returns each token's sum of its rows of `inp`, times its `merging_probs` if there are any.

    Those have the shape of the routing map. With an index map and none of them, nothing is summed, because the map does
    not say how many choices a token had. `probs` is the deprecated name of `merging_probs`.
    """
    checks.one_of("map_type", map_type, ("mask", "index"))
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("Pass merging_probs alone, and not also probs, which is its deprecated name")
        warnings.warn("probs is deprecated; use merging_probs", DeprecationWarning, stacklevel=3)
        merging_probs = probs
    require_rows(inp)
    require_integers("row_id_map", row_id_map, ndim=2 if map_type == "mask" else 1)
    require_on(inp.device, row_id_map=row_id_map)
    if map_type == "index":
        choices = 1 if merging_probs is None else merging_probs.shape[-1]
        places, experts = row_id_map.view(choices, len(row_id_map) // choices).t(), None
    else:
        places, experts = _read_row_id_map(row_id_map, pad_offsets)
        if restore_shape is not None and tuple(restore_shape) != (len(places), inp.shape[1]):
            raise ValueError(f"restore_shape must be {[len(places), inp.shape[1]]}, not {list(restore_shape)}")
    require_within("row_id_map", places, -1, len(inp) - 1)
    if merging_probs is not None:
        require_dense("merging_probs", merging_probs)
        _check_probs("merging_probs", merging_probs := merging_probs.float(), places)
        merging_probs = merging_probs if experts is None else merging_probs.gather(1, experts)
    return routing.combine(inp, Route.to_places(places.int(), len(inp)), merging_probs)


@not_compiled
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Returns the chunks of `inp`, which have these numbers of rows, in the order that `sorted_index` lists them."""
    return routing.combine(inp, _chunk_route(inp, split_sizes, sorted_index))


@not_compiled
def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns what `moe_sort_chunks_by_index` does, and the vector `probs` in the same order."""
    route = _chunk_route(inp, split_sizes, sorted_index)
    _check_probs("probs", probs, route.sources)
    return routing.combine(inp, route), routing.combine(probs, route)


def require_rows(inp: Tensor, height: int | None = None) -> None:
    """Raises unless `inp` is a matrix in high precision, with this many rows if that is given."""
    require_dense("inp", inp)
    if inp.dtype not in COMPUTE_DTYPES:
        raise TypeError(f"inp must be bfloat16, float16 or float32, not {inp.dtype}")
    if inp.ndim != 2 or height not in (None, len(inp)):
        raise ValueError(f"inp must be [{'rows' if height is None else height}, width], not {list(inp.shape)}")


def _check_map(inp: Tensor, routing_map: Tensor, height: int | None) -> None:
    require_dense("routing_map", routing_map)
    if routing_map.ndim != 2 or not routing_map.shape[1]:
        raise ValueError(f"routing_map must be [tokens, experts] or [tokens, k], not {list(routing_map.shape)}")
    require_rows(inp, len(routing_map))
    require_on(inp.device, routing_map=routing_map)
    if height is not None and height < 0:
        raise ValueError(f"num_out_tokens must not be negative, but it is {height}")


def _check_probs(name: str, probs: Tensor, places: Tensor) -> None:
    require_dense(name, probs)
    if probs.dtype not in (*COMPUTE_DTYPES, torch.float64):
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, not {probs.dtype}")
    checks.shaped(name, probs, *places.shape)
    require_on(places.device, **{name: probs})


def _mask_places(inp: Tensor, mask: Tensor, height: int | None) -> Tensor:
    """Returns the row of each token for each expert as `[tokens, experts]`, or -1 where it has none."""
    _check_map(inp, mask, height)
    chosen = mask.bool()
    if height is not None and chosen.is_cpu and (count := int(chosen.sum())) > height:
        raise ValueError(f"num_out_tokens is {height}, but routing_map has {count} choices")
    return (chosen.t().flatten().cumsum(0, dtype=torch.int32) - 1).view(chosen.shape[::-1]).t().where(chosen, -1)


def _permuted(inp: Tensor, places: Tensor, height: int) -> tuple[Tensor, Tensor]:
    """Returns the rows and their `row_id_map`. That lists each token's rows first, so backward reads no others."""
    row_id_map = _row_id_map(places)
    return routing.dispatch(inp, Route.to_places(row_id_map[:, : places.shape[1]], height)), row_id_map


def _permuted_probs(probs: Tensor, places: Tensor, height: int) -> Tensor:
    _check_probs("probs", probs, places)
    return routing.dispatch(probs.flatten(), Route.to_places(places.reshape(-1, 1), height))


def _row_id_map(places: Tensor) -> Tensor:
    """Returns Transformer Engine's map: each token's rows in descending order, their experts, and how many it has."""
    rows, experts = places.sort(1, descending=True)
    return torch.cat((rows, experts.int(), (places >= 0).sum(1, keepdim=True, dtype=torch.int32)), 1)


def _read_row_id_map(row_id_map: Tensor, pad_offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each token's rows, which are -1 after its last, and their experts."""
    count = row_id_map.shape[1] // 2
    if not count or row_id_map.shape[1] % 2 == 0:
        raise ValueError(f"row_id_map must be [tokens, 2 * experts + 1], not {list(row_id_map.shape)}")
    rows, experts, used = row_id_map.split(count, 1)
    experts = experts.long().clamp(0, count - 1)
    if pad_offsets is not None:
        rows = rows + checked_counts("pad_offsets", pad_offsets, count, None, rows.device)[experts]
    return rows.where(torch.arange(count, device=rows.device) < used, -1), experts


def _chunk_route(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Route:
    """Returns the route that reorders the chunks of `inp`, once they are known to fit it."""
    require_rows(inp)
    sizes = checked_counts("split_sizes", split_sizes, None, len(inp), inp.device)
    order = checked_counts("sorted_index", sorted_index, len(sizes), None, inp.device)
    given = torch.as_tensor(sorted_index)
    if given.is_cpu and sorted(given.tolist()) != list(range(len(sizes))):
        raise ValueError(f"sorted_index must list each of the {len(sizes)} chunks once, not {given.tolist()}")
    return Route.of_chunks(sizes, order, len(inp))
