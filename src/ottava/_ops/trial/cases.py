"""Calls that between them launch every kernel, at sizes that leave the last tile part empty.

Each case takes the operations to use, which are the kernels or their references, and returns what is to be compared.
"""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ottava._core.adam import AdamStep, AdamTensors
from ottava._core.formats import BLOCK_1D, BLOCK_2D, E4M3, E5M2, Cast, QuantFormat
from ottava._core.groups import Runs
from ottava._core.operands import MainGrad, Operand, OutputSpec, SavedPreact
from ottava._core.specs import (
    Activation,
    CrossEntropy,
    Heads,
    Norm,
    QKNorm,
    QKSteps,
    RotaryTables,
    ScaleUpdate,
    WeightedActivation,
)
from ottava._ops.pattern import Cache, Pattern, Side
from ottava._ops.reference.optimizer import read as read_state
from ottava._ops.reference.quantize import compress_rows
from ottava._ops.trial import microscaling
from ottava._ops.trial.inputs import BF16, CURRENT, FP32, INNER, TOKENS, WIDTH, Case, Inputs
from ottava._runtime import hardware
from ottava._runtime.trials import Family

_SWIGLU = Activation("swish", gated=True)


def _casts(ops: Any, new: Inputs, fp8: bool) -> Any:
    x, delayed = new.noise(TOKENS, WIDTH), new.delayed(fp8)
    outputs = ops.cast(x, BF16, OutputSpec(delayed, columnwise=True, sums=True), new.dropout())
    stacked = ops.cast_stacked(
        [new.noise(rows, WIDTH) for rows in (128, 48)], BF16, OutputSpec(CURRENT if fp8 else None)
    )
    return outputs, delayed and delayed.amax, ops.sum_partials([(outputs.sums, FP32)]), stacked


def _norms(ops: Any, new: Inputs, fp8: bool) -> Any:
    x, norm = new.noise(TOKENS, WIDTH), Norm(new.noise(WIDTH), new.noise(WIDTH), 1e-5, True, False)
    rows, stats = ops.normalize(x, norm, OutputSpec(new.delayed(fp8)))
    again = ops.renormalize(x, norm, stats, OutputSpec(new.delayed(fp8), columnwise=True))
    grad, *sums = ops.normalize_backward(new.noise(*x.shape), x, norm, stats, new.noise(*x.shape))
    return rows, again, grad, [part.sum(0) for part in sums]


def _heads(ops: Any, new: Inputs, fp8: bool) -> Any:
    heads, rotary = Heads(4, 2, 48, True, True), new.rotary(45, 40)
    grads = [new.noise(3, count, 45, heads.dim) for count in (4, 2, 2)]
    merged = ops.merge_heads(*grads, heads, rotary, OutputSpec(new.delayed(fp8), columnwise=True, sums=True))
    return ops.split_heads(new.noise(3, 45, heads.width), heads, rotary), merged


def _linear(ops: Any, new: Inputs, fp8: bool, tokens: int = TOKENS) -> Any:
    a, b = new.operand(tokens, WIDTH, fp8), new.weight(464, WIDTH, fp8)
    return ops.gemm(a, b, BF16, "fast", new.noise(464), new.dropout(), new.noise(tokens, 464))


def _gate(ops: Any, new: Inputs, fp8: bool) -> Any:
    a, b = new.operand(TOKENS, WIDTH, fp8), new.weight(2 * INNER, WIDTH, fp8)
    spec = OutputSpec(new.delayed(fp8), columnwise=True)
    forward = ops.gemm_activate(a, b, BF16, "fast", new.noise(2 * INNER), _SWIGLU, spec, "plain")
    return forward, _gate_backward(ops, new, fp8, spec._replace(sums=True), "fast")


def _gate_backward(ops: Any, new: Inputs, fp8: bool, spec: OutputSpec, accumulate: str) -> Any:
    a, b = new.operand(TOKENS, WIDTH, fp8), new.weight(INNER, WIDTH, fp8)
    return ops.gemm_activate_backward(a, b, BF16, accumulate, _SWIGLU, SavedPreact(new.noise(TOKENS, 2 * INNER)), spec)


def _block_scaling(ops: Any, new: Inputs) -> Any:
    by_1d, by_2d = (
        OutputSpec(Cast.to(QuantFormat(E4M3, block, True)), columnwise=True) for block in (BLOCK_1D, BLOCK_2D)
    )
    return ops.cast(new.noise(144, WIDTH), BF16, by_2d), _gate_backward(ops, new, True, by_1d, "promoted")


def _token_scaling(ops: Any, new: Inputs) -> Any:
    spec, x = OutputSpec(Cast.to(QuantFormat(E4M3, per_row=True)), columnwise=True), new.noise(TOKENS, WIDTH)
    normalized, _ = ops.normalize(x, Norm(new.noise(WIDTH), None, 1e-5, False, False), spec._replace(columnwise=False))
    a, b = ops.cast(x, BF16, spec).rowwise, new.weight(2 * INNER, WIDTH, fp8=True)
    gated = ops.gemm_activate(a, b, BF16, "fast", None, _SWIGLU, spec, "plain")
    return normalized, a, ops.gemm(a, b, BF16, "fast"), gated


def _qk_steps(ops: Any, new: Inputs) -> Any:
    heads, tables = Heads(4, 2, 48, False, True), RotaryTables(*new.noise(2, 1, 45, 32))
    packed, steps = new.noise(3, 45, heads.width), QKSteps(QKNorm(new.noise(48), new.noise(48), 1e-5, False), tables)
    grads = [new.noise(3, count, 45, heads.dim) for count in (4, 2, 2)]
    outputs, *sums = ops.prepare_qk_backward(grads, packed, heads, steps, OutputSpec())
    return ops.prepare_qk(packed, heads, steps), outputs, [part.sum(0) for part in sums]


def _loss(ops: Any, new: Inputs) -> Any:
    logits, loss = new.noise(3, 9000), CrossEntropy(-100, 0.5, 2.0, 0.1, 0.01)
    return ops.cross_entropy(logits, new.totals(8999, -100, 7).long(), loss, logits, None), logits


def _stored_weights(ops: Any, new: Inputs) -> Any:
    """The weight is just large enough for Hopper to stream it."""
    data, scales, format, *_ = new.weight(112, 4224, fp8=True)
    assert scales is not None
    weight = Operand(data, scales[:1], format, is_stored=True)
    product = ops.gemm(new.operand(3, 4224, False), weight, BF16, "fast")
    joined = ops.join_stored([weight._replace(scales=scales.new_full((1,), inverse)) for inverse in (0.25, 0.5)])
    return ops.widen(weight, BF16), ops.transpose(weight), product, joined


def _scales(ops: Any, new: Inputs) -> Any:
    state = new.noise(3, dtype=FP32).abs(), new.noise(17, 3, dtype=FP32).abs()
    return ops.update_scales([state], ScaleUpdate(448.0, most_recent=False)), state


def _attention(ops: Any, new: Inputs, biased: bool) -> Any:
    query, key, value, grad = (new.noise(2, heads, TOKENS, 64) for heads in (2, 1, 1, 2))
    pattern, dropout = Pattern(window_right=0, scale=0.125), None
    if biased:
        side = Side(padding=torch.arange(TOKENS, device=new.device) >= new.totals(70, TOKENS)[:, None])
        pattern, dropout = Pattern(side, side, bias=new.noise(1, 2, TOKENS, TOKENS), scale=0.125), new.dropout()
    made = ops.forward(query, key, value, pattern, dropout)
    return made.output, ops.backward(grad, query, key, value, pattern, dropout, made, biased)


def _cache(ops: Any, new: Inputs, fp8: bool) -> Any:
    """Append several tokens to a cache, and then decode one, whose keys are split between two programs."""
    stored = new.noise(2, 1, 1, 600, 64)
    if fp8:
        codes, scales = (x.to(new.device) for x in compress_rows(stored.cpu()))
        cache = Cache(codes[0], codes[1], (scales[0], scales[1]))
    else:
        cache = Cache(*stored)
    rotary, results = new.rotary(600, 32), []
    for tokens, length in ((5, 540), (1, 541)):
        sides = Side(new.totals(0, tokens)), Side(new.totals(0, length))
        pattern = Pattern(*sides, window_right=0, bottom_right=True, scale=0.125)
        inputs = new.noise(1, 1, 2, tokens, 64), *new.noise(2, 1, 1, tokens, 64)
        result = ops.attend_to_cache(*inputs, cache, pattern, rotary, None).reshape(-1, 64)
        # Part of an FP8 cache has just been rounded, so the result is held to FP8's limits.
        results.append(Operand(result, torch.ones(1, device=new.device)) if fp8 else result)
    return results


def _rotation(ops: Any, new: Inputs) -> Any:
    return ops.rotate(new.noise(2, 3, TOKENS, 40), new.noise(1, TOKENS, 24, dtype=FP32), False, False)


def _experts(
    ops: Any, new: Inputs, cast: Cast | None, f: Activation, interleaved: bool = False, width: int = WIDTH
) -> Any:
    """Each step starts from inputs of its own. One group has two tiles, one is empty, and some choices name none."""
    chosen = torch.stack((torch.arange(TOKENS) * 0, torch.arange(TOKENS) % 3 + 2), 1)
    groups, spec = ops.lay_out(Runs.of_choices(chosen.to(new.device), 4)), OutputSpec(cast, columnwise=True, sums=True)
    of_weights = cast and Cast.to(cast.format._replace(per_row=False, block=cast.format.block and BLOCK_2D))
    parts = [new.noise(INNER, width) / 16 for _ in range(4)]
    weight = ops.cast_groups(parts, 4, BF16, OutputSpec(of_weights, columnwise=True))
    x, grad = (ops.gather(new.noise(TOKENS, size), groups, BF16, spec) for size in (width, INNER))
    y = ops.gemm(x.rowwise, weight.rowwise, groups, INNER, False, BF16, "fast", new.noise(4 * INNER))
    dx = ops.gemm(grad.rowwise, weight.columnwise, groups, width, True, BF16, "promoted")
    weights, preact = new.noise(TOKENS, 2, dtype=FP32), SavedPreact(new.noise(groups.height, INNER * (1 + f.gated)))
    step = WeightedActivation(f, interleaved, weights)
    hidden, compressed = ops.activate(preact, step, groups, BF16, spec, cast is not None)
    incoming = new.noise(groups.height, INNER)
    back, for_weights = ops.activate_backward(incoming, compressed or preact, step, groups, spec)
    products = [ops.wgrad(outputs.columnwise, x.columnwise, groups, BF16) for outputs in (grad, hidden, back)]
    totals = new.noise(4, INNER, width, dtype=FP32) * 4
    ops.wgrad_into(grad.columnwise, x.columnwise, groups, MainGrad(totals.unbind()[::-1], overwrite=False))
    combined = ops.combine(y, groups.places, weights), ops.combine(dx, groups.places)
    dots = ops.row_dots(new.noise(groups.height, width), new.noise(TOKENS, width), groups.sources, 2)
    results = *combined, *products, totals.flatten(0, 1), for_weights, groups.totals(back.sums), dots
    # Their operands have just been rounded, so the results are held to FP8's limits.
    return results if cast is None else [Operand(result, torch.ones(1, device=new.device)) for result in results]


def _delayed_experts(ops: Any, new: Inputs) -> Any:
    """The last group has no history."""
    scales, amaxes = torch.tensor([13.7, 2.0, 40.0, 1.0], device=new.device), torch.zeros(4, 3, device=new.device)
    groups = ops.lay_out(Runs.of_counts(new.totals(40, 0, 60, 31), TOKENS))
    spec = OutputSpec(CURRENT.with_state(scales, amaxes[:, 1]), columnwise=True)
    x = ops.gather(new.noise(TOKENS, WIDTH), groups, BF16, spec)
    return ops.wgrad(x.columnwise, x.columnwise, groups, FP32), x.rowwise.scales[[0, 2, 3]], amaxes


def _sorted_tokens(ops: Any, new: Inputs) -> Any:
    """The product has a row for each token. The first group fills whole stores, and the last tokens are in none."""
    groups = ops.lay_out(Runs.of_counts(new.totals(70, 0, 50), TOKENS))
    x = ops.gather(new.noise(TOKENS, WIDTH), groups, BF16, OutputSpec(CURRENT)).rowwise
    weight = ops.cast_groups([new.noise(3 * 144, WIDTH)], 3, BF16, OutputSpec(CURRENT)).rowwise
    return ops.gemm(x, weight, groups, 144, False, BF16, "fast", by_token=True)


def _moves(ops: Any, new: Inputs) -> Any:
    sources = ops.reorder(new.totals(40, 0, 60, 31).long(), new.totals(3, 1, 0, 2).long(), TOKENS)
    rows = ops.take(new.noise(TOKENS, WIDTH), sources, 2, new.noise(TOKENS, 2, dtype=FP32))
    return rows, ops.take(new.noise(TOKENS, dtype=FP32), ops.invert(sources, TOKENS + 9))


def _grouped_in_bf16() -> dict[str, Case]:
    return {
        "moving rows": _moves,
        "experts in BF16": partial(_experts, cast=None, f=_SWIGLU),
        "experts in BF16, in wide tiles": partial(_experts, cast=None, f=_SWIGLU, width=INNER),
    }


def _grouped_in_fp8(capability: int) -> dict[str, Case]:
    by_token, clamped = Cast.to(QuantFormat(E4M3, per_row=True)), _SWIGLU._replace(limit=1.5, offset=1.0)
    found: dict[str, Case] = {
        "experts in FP8": partial(_experts, cast=CURRENT, f=_SWIGLU, width=INNER - 16),
        "interleaved experts with token scaling": partial(_experts, cast=by_token, f=clamped, interleaved=True),
        "experts with delayed scaling": _delayed_experts,
        "experts whose tokens are sorted": _sorted_tokens,
    }
    if capability == 90:
        by_block = partial(_experts, cast=Cast.to(QuantFormat(E4M3, BLOCK_1D)), f=_SWIGLU)
        found["experts with block scaling"] = by_block
        found["experts with block scaling, in wide tiles"] = partial(by_block, width=INNER)
    return found


def _adam(ops: Any, new: Inputs, master: torch.dtype, moments: torch.dtype, captured: bool = False) -> Any:
    """The tensors have several chunks and a ragged end. The steps are so large that an error would show."""
    lr, first, second = (torch.tensor(x, device=new.device) if captured else x for x in (0.5, 0.3, 0.2))
    step, parameters = AdamStep(lr, first, second, 0.25, 0.125, 1e-3, 0.1, not captured), []
    for size in (16400, 48, 77):
        p, m, v = (torch.zeros(size, dtype=dtype, device=new.device) for dtype in (master, moments, moments))
        rounded = None if master == FP32 else new.noise(size)
        scales = torch.ones(3, device=new.device) if moments.itemsize == 1 or master == torch.float16 else None
        parameters.append(AdamTensors(p, m, v, new.noise(size), scales, rounded, rounded is not None))
    for _ in range(2):
        ops.adam(parameters, step)
    results = [read_state(own, index) for own in parameters for index in range(3)]
    results += [own.rounded for own in parameters if own.rounded is not None]
    return results if moments.itemsize > 1 else [Operand(x, torch.ones(1, device=new.device)) for x in results]


def _optimizer(fp8: bool) -> dict[str, Case]:
    return {
        "Adam": partial(_adam, master=FP32, moments=FP32),
        "Adam with remainders": partial(_adam, master=torch.int16, moments=BF16, captured=True),
        "Adam with scaled states": partial(_adam, master=torch.float16, moments=E4M3 if fp8 else torch.float16),
    }


def _main_grad(ops: Any, new: Inputs, of_grad: QuantFormat, dtypes: Sequence[torch.dtype]) -> Any:
    """A weight's gradient overwrites NaN, and is then added to that twice, in each of these types."""
    ops = importlib.import_module(ops.__name__.removesuffix(".grouped"))  # The grouped kernel also serves `gemm_into`.
    grad, x = (
        ops.cast(new.noise(TOKENS, width), BF16, OutputSpec(Cast.to(its), rowwise=False, columnwise=True)).columnwise
        for width, its in ((WIDTH, of_grad), (144, of_grad._replace(dtype=E4M3)))
    )
    totals = [torch.full((WIDTH, 144), torch.nan, dtype=dtype, device=new.device) for dtype in dtypes]
    for total in totals:
        for overwrite in (True, False, False):
            ops.gemm_into(grad, x, "promoted", MainGrad((total,), overwrite))
    return totals


def _sums_of_products(capability: int, *dtypes: torch.dtype) -> dict[str, Case]:
    formats = {"a sum of products": QuantFormat(E5M2)}
    if capability == 90 and hardware.cublas_has_blocks():
        formats["a sum of block-scaled products"] = QuantFormat(E4M3, BLOCK_1D)
    return {name: partial(_main_grad, of_grad=format, dtypes=dtypes) for name, format in formats.items()}


def of(family: Family, capability: int, fp8: bool) -> dict[str, Case]:
    """Returns a family's cases by name. Gluon's are those of the two precisions, with Gluon in use."""
    if family == "grouped":
        return _grouped_in_bf16() | (_grouped_in_fp8(capability) if fp8 else {})
    if family == "grouped Gluon":
        return _grouped_in_fp8(capability) | _sums_of_products(capability, FP32) if fp8 else {}
    if family == "microscaling":
        return microscaling.casts() | microscaling.gemms() | {"experts in NVFP4": microscaling.experts}
    if family == "Blackwell":
        return microscaling.gemms()
    if family == "main_grad":
        return _sums_of_products(capability, FP32, BF16)
    if family == "optimizer":
        return _optimizer(fp8)
    if family == "attention":
        attention: dict[str, Case] = {
            "causal attention": partial(_attention, biased=False),
            "attention with padding and a bias": partial(_attention, biased=True),
            "the KV cache": partial(_cache, fp8=False),
            "rotary embedding": _rotation,
        }
        return attention | ({"the FP8 KV cache": partial(_cache, fp8=True)} if fp8 else {})
    shared = {"casts": _casts, "norms": _norms, "head packing": _heads, "a GEMM": _linear, "a gated GEMM": _gate}
    found: dict[str, Case] = {}
    if family != "FP8":
        found |= {f"{name} in BF16": partial(case, fp8=False) for name, case in shared.items()}
        found["a GEMM of few rows"] = partial(_linear, fp8=False, tokens=3)
        found |= {"QK norm and rotary tables": _qk_steps, "the loss": _loss}
    if family != "16-bit" and fp8:
        found |= {f"{name} in FP8": partial(case, fp8=True) for name, case in shared.items()}
        found |= {"FP8 weights": _stored_weights, "the scale update": _scales, "token scaling": _token_scaling}
        if capability == 90:
            found["block scaling"] = _block_scaling
    return found
