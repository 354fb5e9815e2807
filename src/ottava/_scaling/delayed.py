"""Delayed scaling for one module: which slot each tensor has, and the slots that a call is given."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ottava._core.operands import Outputs
from ottava._scaling.backward_pass import running_pass
from ottava._scaling.plan import GemmCasts, GemmPlan, Role, Slot
from ottava._scaling.scales import PendingUpdate, Scales

# This is Transformer Engine's layout. Each GEMM has forward slots for its input, weight and output, and backward slots
# for the gradients of its output and input.
_FORWARD_SLOTS, _BACKWARD_SLOTS = 3, 2


def slot_counts(gemms: int) -> tuple[int, int]:
    """Returns the numbers of forward and of backward slots in a module with this many GEMMs."""
    return _FORWARD_SLOTS * gemms, _BACKWARD_SLOTS * gemms


def slot_of(gemm: int, role: Role) -> int:
    """Returns the slot of a GEMM's input or weight among the forward scales, or of its gradient among the backward."""
    return _BACKWARD_SLOTS * gemm if role == "grad" else _FORWARD_SLOTS * gemm + (role == "weight")


class DelayedScales(NamedTuple):
    """The two directions of a module's delayed scales."""

    forward: Scales
    backward: Scales

    def slots(self, *roles: Role) -> list[int]:
        """Returns the slots that have these roles, in every GEMM."""
        return [slot_of(gemm, role) for gemm in self._gemms for role in roles]

    def current_amax_slots(self, inference: bool) -> frozenset[int]:
        """Returns the forward slots whose casts take their scale from the tensor.

        Only training keeps a history up to date, so inference trusts none but the calibrated scales of its inputs.
        A weight may have moved since then, and its own amax makes no result depend on the batch.
        """
        used = self.slots("input", "weight")
        trusted = used if not inference else self.slots("input") if self.forward.is_calibrated else []
        return frozenset(slot for slot in used if slot not in trusted or self.forward.uses_current_amax(slot))

    def plans(
        self, casts: GemmCasts, forward_slot: Callable[[int], Slot], update: PendingUpdate, outer_pass: int | None
    ) -> tuple[GemmPlan, ...]:
        """Returns a plan for each GEMM.

        `update` is that of the gradient scales, at the end of `outer_pass` if given.
        """
        claim = partial(_claim_grad_slot, self.backward, update, outer_pass, self.backward.are_shared)
        for_groups = partial(_for_all_groups, self.forward, _FORWARD_SLOTS)
        return tuple(
            GemmPlan(
                casts,
                input_slot=for_groups(forward_slot(slot_of(gemm, "input"))),
                weight_slot=for_groups(forward_slot(slot_of(gemm, "weight"))),
                claim_grad_slot=partial(claim, slot_of(gemm, "grad")),
            )
            for gemm in self._gemms
        )

    def calibration_plans(self) -> tuple[GemmPlan, ...]:
        """Returns plans that compute in high precision, and fold the amax of each input and weight into its slot."""
        return tuple(GemmPlan(watch=partial(_collect_amax, self.forward, gemm)) for gemm in self._gemms)

    @property
    def _gemms(self) -> range:
        """The GEMMs by number. With groups, each is the number of its first group, which stands for them all."""
        return range(0, len(self.forward.slot_scales) // _FORWARD_SLOTS, self.forward.groups or 1)


def _for_all_groups(scales: Scales, stride: int, first: Slot) -> Slot:
    """Returns the slots of all of a GEMM's groups as vectors, given that of the first. Without groups, that is all."""
    if not scales.groups:
        return first
    strides = stride, 0 if first.amax is scales.scratch_amax else stride
    vectors = (
        x if x is None else x.as_strided((scales.groups,), (step,)) for x, step in zip(first, strides, strict=True)
    )
    return Slot(*vectors)


def _collect_amax(scales: Scales, gemm: int, role: Role, outputs: Outputs, _: Callable[[], Outputs]) -> None:
    """Folds an operand's amax into its slot. A grouped operand comes with the amax of each group."""
    if role != "grad" and (operand := outputs.rowwise) is not None and operand.data.numel():
        slot: Any = _for_all_groups(scales, _FORWARD_SLOTS, Slot(amax=scales.slot_amaxes[slot_of(gemm, role)])).amax
        amax = operand.amax if scales.groups else operand.data.nan_to_num(0.0, 0.0, 0.0).abs_().amax()
        slot.copy_(slot.maximum(amax))


def _claim_grad_slot(scales: Scales, update: PendingUpdate, outer_pass: int | None, shared: bool, slot: int) -> Slot:
    """Returns a gradient's slot as it is during backward, and schedules the update that its amax calls for."""
    if shared:
        scales.defer(update)
    else:
        running_pass(outer_pass).pending[scales] = update
    scales.expect_amaxes((slot,))
    # E5M2's scales would saturate E4M3.
    is_usable = not scales.uses_current_amax(slot) and scales.were_made_for(update)
    first = Slot(scales.slot_scales[slot] if is_usable else None, scales.slot_amaxes[slot])
    return _for_all_groups(scales, _BACKWARD_SLOTS, first)
