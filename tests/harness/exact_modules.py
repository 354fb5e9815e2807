"""The modules again, from Transformer Engine's description of them. Nothing here comes from Ottava."""

import torch
import torch.nn.functional as F

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PLAIN = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}
GATES = {
    "geglu": PLAIN["gelu"],
    "qgeglu": PLAIN["qgelu"],
    "reglu": PLAIN["relu"],
    "sreglu": PLAIN["srelu"],
    "swiglu": PLAIN["silu"],
    "glu": torch.sigmoid,
}
ACTIVATIONS = (*PLAIN, *GATES, "clamped_swiglu")


def rounded(x, dtype, block=None, power_of_two=False):
    """A matrix after a trip through FP8, with one scale or one for each `block` of rows and columns."""
    if x.numel() == 0:
        return x.float()
    (height, width), (rows, columns), largest = block or x.shape, x.shape, torch.finfo(dtype).max
    padded = F.pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scale = torch.where(amax > 0, (largest / amax.double()).float(), 1.0)
    if power_of_two:
        scale = scale.double().log2().floor().exp2().float()
    blocks = (blocks * scale).clamp(-largest, largest).to(dtype).float() / scale
    return blocks.reshape(padded.shape)[:rows, :columns]


class Rounding:
    """How a recipe rounds each operand `[n, k]` of a GEMM that sums over k."""

    def __init__(self, grad=E5M2, strip=None, square=None, power_of_two=False):
        self.input = lambda x: rounded(x, E4M3, strip, power_of_two)
        self.weight = lambda x: rounded(x, E4M3, square, power_of_two)
        self.grad = lambda x: rounded(x, grad, strip, power_of_two)


class _RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, how):
        ctx.how = how
        ctx.save_for_backward(x, weight)
        return (how.input(x) @ how.weight(weight).T).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), how = ctx.saved_tensors, ctx.how
        dx, dw = how.grad(grad) @ how.weight(weight.T).T, how.grad(grad.T) @ how.input(x.T).T
        return dx.to(x.dtype), dw.to(x.dtype), None


def activate(x, name, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    if name in PLAIN:
        return PLAIN[name](x)
    a, b = x.tensor_split(2, -1)
    if name in GATES:
        return GATES[name](a) * b
    a = a.clamp(max=limit)
    return a * torch.sigmoid(alpha * a) * (b.clamp(-limit, limit) + glu_linear_offset)


def rotate(x, angles, interleaved):
    """`x [sequence, batch, heads, dim]`"""
    angles, channels = angles[: len(x)], angles.shape[-1]
    index = torch.arange(channels, device=x.device)
    if interleaved:
        partner, is_first = index ^ 1, index % 2 == 0
    else:
        partner, is_first = (index + channels // 2) % channels, index < channels // 2
    turned = torch.where(is_first, -x[..., partner], x[..., partner])
    return torch.cat(((x[..., :channels] * angles.cos() + turned * angles.sin()).to(x.dtype), x[..., channels:]), -1)


def attend(q, k, v, causal=True, scale=None):
    """Over `[sequence, batch, heads, dim]`."""
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    scores = torch.einsum("sbhd,tbhd->bhst", q, k) * (scale or q.shape[3] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1), v).flatten(2)


class Reference:
    """Has a method for each module. `options` are the keywords of its constructor and its call."""

    def __init__(self, parameters, options, rounding=None):
        self.parameters, self.option, self.rounding = parameters, options.get, rounding

    def Linear(self, x, prefix=""):
        weight, bias = self._joined(prefix, "weight"), self._joined(prefix, "bias")
        if self.rounding is None:
            return F.linear(x, weight, bias)
        y = _RoundedProduct.apply(x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight, self.rounding)
        return (y if bias is None else y + bias).reshape(*x.shape[:-1], len(weight))

    def LayerNorm(self, x, prefix=""):
        gain = self._gain(prefix)
        return F.layer_norm(x, gain.shape, gain, self.parameters[prefix + "bias"], self._eps())

    def RMSNorm(self, x, prefix=""):
        gain = self._gain(prefix)
        return F.rms_norm(x, gain.shape, gain, self._eps())

    def LayerNormLinear(self, x, prefix=""):
        return self.Linear(self._norm(x, prefix), prefix)

    def LayerNormMLP(self, x, prefix=""):
        hidden = self.Linear(self._norm(x, prefix), prefix + "fc1_")
        hidden = activate(hidden, self.option("activation", "gelu"), **self.option("activation_params", {}))
        return self.Linear(hidden, prefix + "fc2_")

    def MultiheadAttention(self, x, prefix=""):
        batch_first = "bshd" in (self.option("qkv_format"), self.option("attn_input_format"))
        heads = self.option("num_attention_heads")
        groups, dim = self.option("num_gqa_groups", heads), self.option("kv_channels", x.shape[2] // heads)
        if prefix or self.option("input_layernorm"):
            packed = self.LayerNormLinear(x, prefix + "layernorm_qkv.")
        else:
            packed = self.Linear(x, "qkv.")
        packed = (packed.transpose(0, 1) if batch_first else packed).unflatten(2, (heads + 2 * groups, dim))
        if self.option("fuse_qkv_params") and self.option("qkv_weight_interleaved", True):
            roles = ("q" * (heads // groups) + "kv") * groups
        else:
            roles = "q" * heads + "k" * groups + "v" * groups
        q, k, v = (packed[:, :, [i for i, role in enumerate(roles) if role == wanted]] for wanted in "qkv")
        if (angles := self.option("rotary_pos_emb")) is not None:
            pair = angles if isinstance(angles, tuple) else (angles, angles)
            q, k = (rotate(t, a, self.option("rotary_pos_interleaved")) for t, a in zip((q, k), pair, strict=True))
        context = attend(q, k, v, "no_mask" not in (self.option("attn_mask_type"), self.option("self_attn_mask_type")))
        return self.Linear(context.transpose(0, 1) if batch_first else context, prefix + "proj.")

    def TransformerLayer(self, x):
        x = x + self.MultiheadAttention(x, "self_attention.")
        return x + self.LayerNormMLP(x, "layernorm_mlp.")

    def _norm(self, x, prefix):
        return getattr(self, self.option("normalization", "LayerNorm"))(x, prefix + "layer_norm_")

    def _gain(self, prefix):
        return self.parameters[prefix + "weight"] + int(self.option("zero_centered_gamma", False))

    def _eps(self):
        return self.option("eps", self.option("layernorm_epsilon", 1e-5))

    def _joined(self, prefix, kind):
        parts = ("", *(f"{name}_" for name in self.option("parameters_split", ("query", "key", "value"))))
        found = [self.parameters[name] for part in parts if (name := prefix + part + kind) in self.parameters]
        return torch.cat(found) if found else None
