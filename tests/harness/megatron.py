"""Megatron-Core's GPT on CPU or GPU ranks. `start` must run first, in a process of its own."""

import contextlib
import functools
import logging
import multiprocessing
import os
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist

import ottava

VOCABULARY, LENGTH, BATCH, MICROBATCHES = 64, 32, 2, 2


class _Idle:
    """A stream or an event, whose every method does nothing."""

    def __init__(self, *args, **kwargs): ...

    def __getattr__(self, name):
        return _Idle


class _Cpu(str):
    """The current device, which Megatron also writes into names such as `cuda:0`."""

    def __format__(self, spec):
        return "0"


def _on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _with_arguments(function, change):
    def changed(*args, pin_memory=None, **kwargs):
        return function(*map(change, args), **{name: change(value) for name, value in kwargs.items()})

    return changed


def start(on_gpu=False, with_ottava=True):
    """Readies this process for Megatron, which takes Ottava for Transformer Engine if it is `with_ottava`."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    vars(torch.jit).setdefault("script", None)  # Megatron names it, though it does not use it. PyTorch has dropped it.
    if with_ottava:
        ottava.compat.install()
    if not on_gpu:
        _take_the_cpu_for_a_gpu()
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._get_write_results_queue = functools.cache(
        lambda: multiprocessing.get_context("fork").Manager().Queue()
    )


def _take_the_cpu_for_a_gpu():
    cuda, type_of = torch.cuda, torch.Tensor.type
    cuda.current_device, cuda.is_current_stream_capturing = lambda: _Cpu("cpu"), lambda: False
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = cuda.synchronize = _Idle
    cuda.stream, cuda.manual_seed = contextlib.nullcontext, torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange", "rand", "randn", "zeros_like", "empty_like"):
        setattr(torch, name, _with_arguments(getattr(torch, name), _on_cpu))
    torch.Tensor.cuda, torch.Tensor.to = lambda x, *_, **__: x, _with_arguments(torch.Tensor.to, _on_cpu)
    # Its optimizers compare the names of types, and its counts become lists only when they come from a GPU.
    torch.Tensor.type = lambda x, *args: type_of(x, *args) if args else type_of(x).replace("torch.", "torch.cuda.")
    mesh_of, exchange = dist.DeviceMesh.from_group, dist.all_to_all_single
    dist.DeviceMesh.from_group = lambda group, device_type, **kwargs: mesh_of(group, "cpu", **kwargs)
    dist.all_to_all_single = lambda *args, **kwargs: exchange(
        *args, **{k: x.tolist() if hasattr(x, "tolist") else x for k, x in kwargs.items()}
    )
    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def build(parallel=None, distributed_optimizer=False, fuse_wgrad=False, optimizer=None, fsdp=None, **options):
    """A model in DDP, with its optimizer.

    `parallel` has the sizes of each kind of parallelism. `fsdp` names a strategy of Megatron's own FSDP, which then
    takes DDP's place.
    """
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**parallel or {})
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    dtype, experts = torch.bfloat16 if options.get("bf16") else torch.float32, options.get("num_moe_experts")
    sizes = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 64, "num_attention_heads": 4, "num_query_groups": 2}
    llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    others = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.1, "apply_rope_fusion": True}
    others |= {
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "add_bias_linear": not experts,
        "fp8_amax_history_len": 4,
    }
    op_fuser = options.pop("use_te_op_fuser", False)
    kind = MLATransformerConfig if options.get("multi_latent_attention") else TransformerConfig
    config = kind(**sizes | llama | others | (parallel or {}) | options)
    config.finalize_model_grads_func = finalize_model_grads
    spec = get_gpt_layer_with_transformer_engine_spec(
        experts,
        config.moe_grouped_gemm,
        config.qk_layernorm,
        config.multi_latent_attention,
        use_te_op_fuser=op_fuser,
        use_te_activation_func=config.use_te_activation_func,
    )
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    model = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope", **ends).cuda()
    for module in model.decoder.modules():  # Its own switch for this needs Apex, for the output layer.
        if fuse_wgrad and hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
        if isinstance(module, ottava.ops.SwiGLU):  # Megatron asks for this, which TE's activations lack too.
            module.sharded_state_dict = lambda *_: {}
    wrapping = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=distributed_optimizer)
    if fsdp is None:
        ddp = DistributedDataParallel(config, wrapping, model)
    else:
        wrapping.use_megatron_fsdp, wrapping.data_parallel_sharding_strategy = True, fsdp
        wrapping.fsdp_double_buffer = fsdp == "optim_grads_params"
        wrapping.average_in_collective = True  # Gloo lacks the scaled sum that it would use otherwise.
        ddp = FullyShardedDataParallel(config, wrapping, model, device=next(model.parameters()).device)
    same = {"bf16": config.bf16, "params_dtype": dtype, "use_distributed_optimizer": distributed_optimizer}
    settings = OptimizerConfig(lr=1e-3, adam_eps=1e-4, **same, **optimizer or {})
    return SimpleNamespace(model=model, ddp=ddp, optimizer=get_megatron_optimizer(settings, [ddp]))


def train(run, steps):
    """The loss and the gradient's norm at each of these steps. Every rank has the same batch."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.utils import get_batch_on_this_cp_rank

    def forward(batches, model):
        def loss_of(losses):
            total.add_(losses.detach().mean())
            return losses.mean() / parallel_state.get_context_parallel_world_size(), {}

        batch = get_batch_on_this_cp_rank(next(batches))
        return model(batch["tokens"], None, None, labels=batch["labels"]), loss_of

    results = []
    for number in steps:
        tokens = torch.randint(
            VOCABULARY, (MICROBATCHES, BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(number)
        ).cuda()
        batches = iter([{"tokens": x[:, :-1], "labels": x[:, 1:].contiguous()} for x in tokens])
        total = torch.zeros(()).cuda()
        run.ddp.zero_grad_buffer()
        run.optimizer.zero_grad()
        run.model.set_is_first_microbatch()
        sizes = {"num_microbatches": MICROBATCHES, "seq_length": LENGTH, "micro_batch_size": BATCH}
        get_forward_backward_func()(forward_step_func=forward, data_iterator=batches, model=run.ddp, **sizes)
        dist.all_reduce(total)
        last_stages = dist.get_world_size() // parallel_state.get_pipeline_model_parallel_world_size()
        results.append((total.item() / last_stages / MICROBATCHES, float(run.optimizer.step()[1])))
    return torch.tensor(results)


def _state(run, with_optimizer, is_loading):
    from megatron.core import parallel_state

    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    metadata["distrib_optim_sharding_type"] = "fully_reshardable"
    state = {"model": run.model.sharded_state_dict(metadata=metadata)}
    if with_optimizer:
        state["optimizer"] = run.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    return state


def save(run, folder, with_optimizer=False):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(_state(run, with_optimizer, False), str(folder))


def load(run, folder, with_optimizer=False):
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load(_state(run, with_optimizer, True), str(folder))
    run.model.load_state_dict(state["model"])
    run.optimizer.load_state_dict(state["optimizer"]) if with_optimizer else run.optimizer.reload_model_params()
    return run
