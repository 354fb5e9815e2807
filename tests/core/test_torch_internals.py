"""Each private part of PyTorch still does what Ottava relies on."""

import functools
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from harness.ranks import on_ranks
from ottava._core import torch_internals as internals


def in_backward(*functions):
    """Call each function from the backward of a node of its own, all in one pass, and return the results."""
    results, y = [], torch.zeros((), requires_grad=True)
    for function in reversed(functions):
        y = y * 2
        y.grad_fn.register_prehook(lambda grads, function=function: results.append(function()))
    y.backward()
    return results


def test_backward_pass_id():
    first, same = in_backward(internals.backward_pass_id, internals.backward_pass_id)
    assert first == same != -1
    assert in_backward(internals.backward_pass_id) != [first]
    assert internals.backward_pass_id() == -1


def test_after_backward_pass_runs_last_and_lets_go():
    events = []

    def queue():
        def callback():
            events.append("end")

        internals.after_backward_pass(callback)
        return weakref.ref(callback)

    callback, _ = in_backward(queue, lambda: events.append("later node"))
    assert events == ["later node", "end"]
    assert callback() is None


def test_tensors_sharing():
    x = torch.zeros(4)
    view, counts = x[1:], [internals.tensors_sharing(x)]
    del view
    assert [*counts, internals.tensors_sharing(x)] == [2, 1]


def test_assert_on_device():
    internals.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="seen"):
        internals.assert_on_device(torch.tensor(False), "seen")


def test_node_numbers():
    start = internals.next_node_number()
    assert in_backward(internals.running_node_number, internals.running_node_number) == [start + 1, start]
    assert internals.next_node_number() == start + 2
    assert internals.running_node_number() is None


def test_will_run():
    x, w, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    y = x * (doubled := 2 * w)
    y.register_hook(lambda _: seen.append(internals.will_run(doubled.grad_fn)))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [False, True]


@pytest.mark.parametrize(("overwrite", "expected"), [(False, [3, 3]), (True, [2, 2])])
def test_update_in_place(overwrite, expected):
    x = torch.ones(2)
    internals.update_in_place(x.split(1), (2 * x).split(1), overwrite)
    assert x.tolist() == expected


def test_multiply_in_place_and_norms():
    tensors = [torch.tensor([3.0, 4.0], dtype=torch.bfloat16), torch.ones(1, dtype=torch.bfloat16)]
    internals.multiply_in_place(tensors, 2)
    found = internals.norms(tensors, 2)
    assert (found.tolist(), found.dtype) == ([10, 2], torch.float32)


def test_inside_autograd_function():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return torch.tensor(internals.inside_autograd_function())

    assert Probe.apply()
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert not internals.inside_autograd_function()
    assert in_backward(internals.inside_autograd_function) == [False]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert internals.has_hooks(module) and internals.hooks_of(module) == [print]
    assert not internals.has_hooks(module)
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(print):
        assert internals.hooks_of(module) == [print]


def test_a_replaced_sdpa_is_noticed(monkeypatch):
    assert not internals.sdpa_is_replaced()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", print)
    assert internals.sdpa_is_replaced()


def test_a_call_without_torch_function():
    class Silent(torch.Tensor):
        __torch_function__ = classmethod(lambda *_, **__: None)

    x = torch.ones(3).as_subclass(Silent)
    assert (x.numel(), internals.without_torch_function(torch.Tensor.numel, x)) == (None, 3)


@pytest.mark.parametrize("retain", [False, True])
def test_take_saved_tensors(retain):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.full((), 3.0))
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            (saved,) = internals.take_saved_tensors(ctx)
            result, reference = grad * saved, weakref.ref(saved)
            del saved
            assert (reference() is not None) == retain
            return result

    x = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(Probe.apply(x), x, retain_graph=retain)[0] == 3


def test_flatten_and_unflatten():
    value = ((1, [2]), {"a": None})
    leaves, structure = internals.flatten(value)
    assert leaves == [1, 2, None]
    assert internals.unflatten([3, 4, 5], structure) == ((3, [4]), {"a": 5})


def test_copies():
    tensors = [torch.tensor([1.5, -2.0]), torch.tensor(3.0, dtype=torch.bfloat16)]
    for copy, tensor in zip(internals.copies(tensors), tensors, strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0)
        assert copy.data_ptr() != tensor.data_ptr()


def test_watching_operators():
    x, seen = torch.ones(2, 3), []

    def watcher(operator, args, kwargs, result):
        geometry = internals.only_changes_geometry(operator, args, result)
        seen.append((internals.only_allocates(operator), geometry, result.shape))

    with internals.WatchOperators(watcher):
        assert internals.operators_are_watched()
        torch.empty_like(x).view(6)
        x.t() + 1
    assert not internals.operators_are_watched()
    assert seen == [(True, False, (2, 3)), (False, True, (6,)), (False, True, (3, 2)), (False, False, (3, 2))]


def test_no_autocast(device):
    x = torch.ones(2, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        with internals.no_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_scaled_mm(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    a, b = torch.randint(-2, 3, (2, 32, 32), device=device).to(torch.float8_e4m3fn)
    scales, bias = torch.tensor([[0.5], [4.0]]), torch.arange(32, device=device).bfloat16()
    y = internals.scaled_mm(a, b.t(), *(scale.to(device) for scale in scales), bias, torch.bfloat16, False)
    assert torch.equal(y, (2 * a.float() @ b.float().t() + bias).bfloat16())


@pytest.mark.gpu
def test_current_device_and_stream():
    assert internals.current_device() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.raw_stream(stream.device.index) == stream.cuda_stream


def test_dense_attention(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("is used from compute capability 9.0")
    grad, *inputs = (torch.randn(2, heads, 256, 64, device=device, dtype=torch.bfloat16) for heads in (4, 4, 2, 2))
    wide = [x.double().requires_grad_() for x in inputs]
    exact = F.scaled_dot_product_attention(*wide, is_causal=True, scale=0.2, enable_gqa=True)
    made = internals.dense_attention(*inputs, 0.0, True, 0.2)
    found = made[0], *internals.dense_attention_backward(grad, *inputs, made, 0.0, True, 0.2)
    for ours, expected in zip(found, (exact, *torch.autograd.grad(exact, wide, grad.double())), strict=True):
        assert (ours - expected).norm() < 2**-6 * expected.norm()


def test_saved_tensors_are_hooked():
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensors_are_hooked()
    assert not internals.saved_tensors_are_hooked()


def test_hooking_one_saved_tensor_is_noticed():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

    seen = []
    internals.before_hooking_one_saved_tensor(Square, seen.append)
    y = Square.apply(torch.ones(1, requires_grad=True))
    assert y.grad_fn.saved_tensors == (1,) and not seen
    y.grad_fn._raw_saved_tensors[0].register_hooks(lambda x: x + 1, lambda x: x)
    assert y.grad_fn.saved_tensors == (2,) and seen == [y.grad_fn]


def test_descendants():
    shared = torch.nn.ReLU()
    model = torch.nn.Sequential(torch.nn.Sequential(shared, torch.nn.Tanh()), shared)
    model.register_module("absent", None)
    assert internals.descendants(model) == [module for _, module in model.named_modules(remove_duplicate=False)][1:]


def test_borrowed(device):
    x = torch.arange(12.0, device=device)
    with torch.inference_mode():
        borrowed = internals.borrowed(x.device, x[2:].data_ptr(), 32, (2, 2), (1, 6), x.dtype)
    borrowed.neg_()
    assert x.tolist() == [0, 1, -2, -3, 4, 5, 6, 7, -8, -9, 10, 11]


def test_allocator(device):
    x = internals.allocator(torch.empty(0, device=device).device)((2, 3), (1, 2), torch.float8_e5m2)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.float8_e5m2, device.type)


def test_tracers_and_transforms_are_noticed():
    seen = []

    def probe(x):
        seen.append((internals.is_transformed_or_traced(), internals.graph_is_traced()))
        return x + 1

    x = torch.ones(2)
    for call in (probe, torch.func.vmap(probe), make_fx(probe)):
        call(x)
    with torch.autograd.forward_ad.dual_level():
        probe(x)
    assert seen == [(False, False), (True, False), (True, True), (True, False)]
    compiled = torch.compile(lambda x: x + internals.is_transformed_or_traced(), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), x)


def test_kinds_of_tensor_are_told_apart():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(internals.is_batched(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert [*seen, internals.is_batched(x)] == [True, False]
    assert [internals.is_lazy(t) for t in (x, torch._neg_view(x), torch._efficientzerotensor(2))] == [False, True, True]
    assert [internals.is_wrapper(t) for t in (x, torch.nn.Parameter(x), TwoTensor(x, x))] == [False, False, True]


def test_a_graph_alias_passes_gradients_on_and_holds_no_memory():
    leaf = torch.ones(2, requires_grad=True)
    x = leaf + 1
    alias, storage = internals.graph_alias(x), weakref.ref(x.untyped_storage())
    alias.data = torch.zeros(2)
    del x
    assert storage() is None
    assert torch.equal(torch.autograd.grad((3 * alias).sum(), leaf)[0], torch.full((2,), 3.0))


def test_selective_checkpointing_does_not_see_hidden_operators():
    seen = []

    def policy(ctx, operator, *args, **kwargs):
        seen.append(operator)
        return CheckpointPolicy.PREFER_RECOMPUTE

    def function(x):
        return internals.hidden_from_checkpoint(torch.sin)(x).cos()

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=False, context_fn=contexts)
    assert torch.ops.aten.cos.default in seen
    assert torch.ops.aten.sin.default not in seen


@pytest.mark.parametrize("grad_mode", [False, True])
def test_an_autograd_function_shows_whether_it_will_have_a_backward(grad_mode):
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(internals.may_have_backward())
            return x.clone()

    with torch.set_grad_enabled(grad_mode):
        Probe.apply(torch.ones(1, requires_grad=True))
        assert seen == [internals.may_have_backward()] == [grad_mode]


def test_every_function_is_named_in_a_test():
    public = [name for name, value in vars(internals).items() if getattr(value, "__module__", "") == internals.__name__]
    tests = Path(__file__).read_text(encoding="utf-8")
    assert [name for name in public if not name.startswith("_") and f"internals.{name}" not in tests] == []


def sharded_and_received(rank):
    model, seen = torch.nn.Sequential(torch.nn.Linear(2, 2)), []
    assert not internals.is_fully_sharded(model[0])
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    assert internals.is_fully_sharded(model[0])

    def watcher(operator, args, kwargs, result):
        seen.extend(internals.received_by(operator, args))
        internals.wait_for(result[1])

    x = torch.ones(2)
    with internals.WatchOperators(watcher):
        torch.distributed.broadcast(x, 0)
    assert [tensor is x for tensor in seen] == [True]


@pytest.mark.slow
def test_fsdp_and_collectives_are_noticed():
    on_ranks(1, sharded_and_received)


def test_what_the_compiler_is_kept_out_of():
    constant, eager = (
        internals.constant_under_dynamo(lambda: len(str(object))),
        internals.not_compiled(torch.compiler.is_compiling),
    )
    assert torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(torch.zeros(())) == len(str(object))
    assert torch.compile(lambda x: x + eager(), backend="eager")(torch.zeros(())) == 0


@pytest.mark.parametrize("retain", [False, True])
def test_a_function_and_its_gradients(retain):
    class Double(internals.Function):
        @staticmethod
        def forward(ctx, x):
            assert not internals.transforms_are_active()
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad + internals.graph_is_retained()

    x = torch.ones((), requires_grad=True)
    edges = [[torch.autograd.graph.get_gradient_edge(tensor)] for tensor in (Double.apply(x), x)]
    assert internals.gradients(*edges, [torch.ones(())], retain)[0] == 2 + retain
    assert torch.func.vmap(lambda x: x + internals.transforms_are_active())(torch.zeros(1)) == 1


def test_autograd_is_turned_on_again_inside_an_autograd_function():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with internals.eager_inside_operator(differentiable=True):
                return torch.tensor([(x * 2).requires_grad, internals.inside_autograd_function()])

    assert Probe.apply(torch.ones(1, requires_grad=True)).tolist() == [True, False]


def test_products_and_their_bindings():
    aten, x = torch.ops.aten, torch.eye(2)
    assert [internals.is_product(op) for op in (aten.mm.default, aten._scaled_mm.default, aten.add.Tensor)] == [1, 1, 0]
    assert torch.equal(internals.binding_of(aten.mm.default)(x, 2 * x), 2 * x)


def test_the_address_of_a_storage_that_is_freed():
    x = torch.zeros(4)
    view = x[1:]
    assert internals.storage_address(view) == x.data_ptr()
    x.untyped_storage().resize_(0)
    assert internals.storage_address(view) == 0


def test_views_versions_and_writes():
    x, y = torch.zeros(2), torch.ones(2)
    with internals.counting_versions():
        internals.maximum_in_place([x], [y])
    assert (x.tolist(), internals.version(x)) == ([1, 1], 1)
    assert internals.base_of(x[1:].t()) is x and internals.base_of(x) is None
    assert internals.storage_of(x[1:]) == internals.storage_of(x) != internals.storage_of(y)
    assert [tensor is x for tensor in internals.written_by(torch.ops.aten.add_.Tensor, (x, y), {})] == [True]
    assert internals.map_tensors(len, {"a": [x, 7]}) == {"a": [2, 7]}


def test_a_wrapper_has_geometry_and_no_memory():
    class Wrapper(torch.Tensor):
        __torch_function__ = internals.no_torch_function
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    wrapper = internals.wrapper_like(Wrapper, torch.ones(2, 3).t(), torch.bfloat16)
    assert (wrapper.shape, wrapper.stride(), wrapper.dtype, wrapper.data_ptr()) == ((3, 2), (1, 3), torch.bfloat16, 0)


def test_hooks_are_attached_again_after_a_swap():
    x, seen = torch.nn.Parameter(torch.ones(1)), []
    x.register_hook(seen.append)
    torch.utils.swap_tensors(x, torch.nn.Parameter(torch.ones(1)))
    internals.attach_hooks_again(x)
    x.sum().backward()
    assert len(seen) == 1


def test_selective_checkpointing_is_noticed():
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    x, active = torch.zeros(1, requires_grad=True), internals.selective_checkpoint_is_active
    assert checkpoint(lambda x: x + active(), x, use_reentrant=False, context_fn=contexts) == 1
    with internals.WatchOperators(lambda *_: None):
        assert not active()
