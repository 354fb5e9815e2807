"""The precision of a module's latest call, and why it was that."""

from ottava._core.sizes import ALIGNMENT, SMALL_M
from ottava._report.layers import Gemm
from ottava._runtime import hardware
from ottava._scaling.quantizers import is_microscaled
from ottava._scaling.state import LatestCall
from ottava._weights.fp8_weight import Fp8Weight

UNREACHED = "it is frozen, and no gradient has been seen to pass through it"


def is_emulated(latest: LatestCall) -> bool:
    return latest.asked.emulate or not hardware.support(latest.device).kernels


def is_padded(gemm: Gemm) -> bool:
    return bool(gemm.inputs % ALIGNMENT or gemm.outputs % ALIGNMENT)


def why(latest: LatestCall | None, gemm: Gemm) -> str:
    if latest is None:
        return "it has not run"
    asked, support = latest.asked, hardware.support(latest.device)
    if asked.calibrating is not None:
        return "it ran under autocast(enabled=False, calibrating=True), which collects amaxes"
    if asked.recipe is None:
        return "it ran outside autocast, or with enabled=False"
    wanted = type(asked.recipe).__name__
    if latest.recipe is None:
        if support.no_fp8 and not asked.emulate and latest.device.type != "cpu":
            return f"{wanted} was asked for, but {support.no_fp8}"
        stored = any(isinstance(weight, Fp8Weight) for weight in gemm.weights)
        few = f"at most {SMALL_M} tokens" if stored else "one token of each sequence"
        return f"it was decoding, where rounding would save no time: no gradients, and {few}"
    ran = type(latest.recipe).__name__
    is_as_asked = isinstance(latest.recipe, type(asked.recipe))
    notes = [wanted if is_as_asked else f"{ran}: {wanted} was asked for, but {support.no_block_scaling}"]
    if is_emulated(latest):
        cause = "emulate=True" if asked.emulate else support.no_fp8
        notes.append(f"emulated, which is slower than high precision ({cause})")
    elif is_microscaled(latest.recipe) and (problem := hardware.microscaled_gemm_problem(latest.device)):
        notes.append(f"multiplied in BF16 ({problem})")
    if asked.lean:
        notes.append("lean memory")
    if is_padded(gemm):
        notes.append(f"padded to multiples of {ALIGNMENT}")
    return ", ".join(notes)


def why_stored(latest: LatestCall | None, weight: Fp8Weight) -> str:
    if latest is None:
        return "stored in FP8"
    if latest.recipe is None:
        return "stored in FP8, and widened for a GEMM in high precision"
    if is_microscaled(latest.recipe) or latest.recipe.float8_block_scaling() != bool(weight.format.block):
        return "stored in FP8 for another kind of scaling than the recipe's, and so rounded again on each call"
    return "stored in FP8"
