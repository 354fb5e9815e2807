"""Any order of training, validation, failure, saving and loading follows the rules of docs/scaling.md."""

import contextlib
import copy
import io

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.utils.checkpoint import checkpoint

import ottava
from harness.exact_modules import E4M3, E5M2
from ottava.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format

PATTERN = torch.linspace(-1, 0.7, 64).view(4, 16)  # Its amax is 1.
AMAXES = st.sampled_from([1.0, 0.0, 3e-9, 0.02, 0.7, 5.0, 1300.0])
RECIPES = st.builds(
    DelayedScaling,
    st.integers(0, 2),
    st.sampled_from([Format.HYBRID, Format.E4M3]),
    st.integers(1, 4),
    st.sampled_from(["max", "most_recent"]),
)


class Slot:
    """The rules for one tensor. With no `scale`, it takes one from the current amax."""

    def __init__(self, recipe, dtype):
        self.dtype, self.largest, self.most_recent = dtype, torch.finfo(dtype).max, recipe.amax_compute_algo != "max"
        self.limit = torch.tensor(self.largest / 2**recipe.margin)
        self.scale, self.newest, self.past = None, 0.0, [0.0] * (recipe.amax_history_len - 1)

    def rounded(self, tensor, record=True):
        """A call that records nothing scales by its own tensor."""
        amax = tensor.abs().max()
        scale = (record and self.scale) or (self.limit / amax if amax else 1.0)
        if record:
            self.newest = max(self.newest, amax.item())
        return (tensor * scale).clamp(-self.largest, self.largest).to(self.dtype).float() / scale

    def update(self):
        if self.newest:
            self.scale = self.limit / (self.newest if self.most_recent else max([self.newest, *self.past]))
            self.newest, self.past = 0.0, [*self.past, self.newest][1:]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


class Run(RuleBasedStateMachine):
    """The weight is a multiple of the identity, so each result shows how its operands were rounded."""

    @initialize(recipe=RECIPES)
    def start(self, recipe):
        self.recipe, self.module, self.saved, self.stale = recipe, self.fresh(), [], False
        self.slots = self.new_slots()

    def fresh(self):
        return ottava.Linear(16, 16, bias=False, init_method=torch.nn.init.eye_, device="cpu")

    def new_slots(self):
        return [Slot(self.recipe, t) for t in (E4M3, E4M3, E5M2 if self.recipe.fp8_format is Format.HYBRID else E4M3)]

    def region(self):
        return ottava.autocast(recipe=self.recipe, emulate=True)

    def forward(self, amaxes, reentrant=None):
        inputs = [(amax * PATTERN).requires_grad_() for amax in amaxes]
        with self.region():
            run = self.module if reentrant is None else lambda x: checkpoint(self.module, x, use_reentrant=reentrant)
            outputs = [run(x) for x in inputs]
        weight = self.slots[1].rounded(self.module.weight.detach())
        assert_close(outputs, [self.slots[0].rounded(x.detach()) @ weight for x in inputs])
        for slot in self.slots[:2]:
            slot.update()
        return inputs, outputs, weight

    @rule(calls=st.lists(st.tuples(AMAXES, AMAXES), min_size=1, max_size=2), reentrant=st.none() | st.booleans())
    def train(self, calls, reentrant):
        inputs, outputs, weight = self.forward([amax for amax, _ in calls], reentrant)
        grads = [amax * PATTERN for _, amax in calls]
        torch.autograd.backward(outputs, grads)
        assert_close([x.grad for x in inputs], [self.slots[2].rounded(grad) @ weight for grad in grads])
        self.slots[2].update()
        self.stale = False

    @rule(size=st.sampled_from([0.3, 2.0, 70.0]))
    def change_the_weight(self, size):
        self.module.weight.data = size * torch.eye(16)

    @rule(amax=AMAXES, context=st.sampled_from([torch.no_grad, torch.inference_mode]), eval_mode=st.booleans())
    def evaluate(self, amax, context, eval_mode):
        x, weight = amax * PATTERN, self.module.train(not eval_mode).weight.detach()
        with context():
            assert_close(self.module(x), x @ weight)
            with self.region():
                assert_close(self.module(x), self.slots[0].rounded(x, False) @ self.slots[1].rounded(weight, False))

    @rule(recipe=st.sampled_from([None, Float8CurrentScaling(), Float8BlockScaling()]))
    def train_in_another_precision(self, recipe):
        with ottava.autocast(recipe=recipe, emulate=True) if recipe else contextlib.nullcontext():
            self.module(PATTERN).sum().backward()
        self.stale = True
        for slot in self.slots:
            slot.scale = None

    @rule(amax=AMAXES)
    def fail_in_forward(self, amax):
        with pytest.raises(ValueError, match="last dimension"), self.region():
            self.module(self.module(amax * PATTERN)[:, 1:])

    @precondition(lambda self: not self.stale)
    @rule(amax=AMAXES, grad_amax=AMAXES)
    def fail_in_backward(self, amax, grad_amax):
        """The pass does not reach its update, so its amax waits in row 0 for the next."""
        (x,), (y,), _ = self.forward([amax])
        x.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            y.backward(grad_amax * PATTERN)
        self.slots[2].rounded(grad_amax * PATTERN)

    @rule()
    def save(self):
        torch.save(self.module.state_dict(), file := io.BytesIO())
        self.saved.append((file.getvalue(), copy.deepcopy(self.slots)))

    @precondition(lambda self: self.saved)
    @rule(data=st.data(), fresh=st.booleans())
    def load(self, data, fresh):
        file, slots = self.saved[data.draw(st.integers(0, len(self.saved) - 1))]
        self.module, self.slots, self.stale = self.fresh() if fresh else self.module, copy.deepcopy(slots), False
        self.module.load_state_dict(torch.load(io.BytesIO(file)))

    @rule()
    def load_the_weight_alone(self):
        self.module.load_state_dict({"weight": self.module.weight.detach().clone()})
        self.slots, self.stale = self.new_slots(), False

    @rule()
    def go_on_with_a_copy(self):
        self.module = copy.deepcopy(self.module)

    @invariant()
    def the_state_is_that_of_the_rules(self):
        for slot, (side, index) in zip(self.slots, (("fwd", 0), ("fwd", 1), ("bwd", 0)), strict=True):
            scales, history = self.module.fp8_meta.get(f"scaling_{side}"), [slot.newest, *slot.past]
            assert history == ([0.0] * len(history) if scales is None else scales.amax_history[:, index].tolist())
            assert slot.scale is None or scales.scale[index] == slot.scale


TestAnyOrder = Run.TestCase
TestAnyOrder.settings = settings(
    max_examples=40, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
