"""The fused blocks: each is a forward and a backward pass over `Ops`, and runs as one autograd node.

    function.py      Runs any block as an autograd node, from recorded launches where it can
    linear.py        [norm], GEMM, and then dropout and a residual, or the split into heads
    mlp.py           [norm], GEMM, activation, GEMM, dropout and a residual
    attention.py     Attention, and the rotary embedding on its own
    norm.py          A norm on its own
    layer.py         A whole layer, as the passes of four blocks in a row
    loss.py          An output head and its cross-entropy, which has autograd functions of its own
    gemm.py          The steps of one linear map, which the blocks share
    norm_linear.py   The steps of a block's first GEMM and the norm ahead of it
    low_rank.py      The steps of a LoRA adapter beside a linear map
    comm.py          The collectives inside a block

No recipe is named here. A block learns about precision from its `Plan`.
"""
