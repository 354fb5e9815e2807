"""The fused blocks: each is a forward and a backward pass over `Ops`, and runs as one autograd node.

    linear.py        [norm], GEMM, and then dropout and a residual, or the split into heads
    mlp.py           [norm], GEMM, activation, GEMM, dropout and a residual
    attention.py     Attention, and the rotary embedding on its own
    layer.py         A whole layer, as the passes of four blocks in a row
    experts.py       A mixture of experts: gather, grouped GEMM, activation, grouped GEMM, and each token's sum
    grouped.py       A grouped GEMM on its own, and the steps that the experts share with it
    norm.py          A norm on its own
    activation.py    An activation on its own

These have autograd functions of their own:

    loss.py          An output head and its cross-entropy
    routing.py       The dispatch of tokens to experts, and the combining of their results

The blocks share these steps:

    gemm.py          One linear map
    norm_linear.py   A block's first GEMM and the norm ahead of it
    low_rank.py      A LoRA adapter beside a linear map
    comm.py          The collectives inside a block
    padding.py       The padding of widths to multiples of 16, outside the blocks

And these connect them to autograd:

    function.py      Runs any block as an autograd node, from recorded launches where it can
    tree.py          Flattens records of tensors, and rebuilds them
    saving.py        Saves tensors for backward, and restores their layouts
    second_order.py  Runs a backward pass in plain PyTorch, for `create_graph=True`

No recipe is named here. A block learns about precision from its `Plan`.
"""
