"""ViT (Dosovitskiy et al., 2021), DeiT (Touvron et al., 2021) and DINOv2 (Oquab et al., 2024),
with timm's parameter names."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field

from kdjax.config.fields import Count, Positive, Side
from kdjax.models import layers
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.family import Family, with_joined_qkv
from kdjax.models.layers import Conv, Init, LayerNorm, Linear, Outputs
from kdjax.models.layers.transformer import FeedForward, LayerScale, SelfAttention

MAX_PATCHES = 2**14  # attention's memory is quadratic in them
# Width, depth and heads.
SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}
# From transformers' names, in its files and in its modules, to kdjax's. They apply in turn.
_KEY_RULES = (
    (r"^((vit|deit|dinov2)\.)?(embeddings\.)?", ""),
    (r"^position_embeddings", "pos_embed"),
    (r"^distillation_token", "dist_token"),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^(encoder\.layer|layers)", "blocks"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"attention\.q_proj", "attn.query"),
    (r"attention\.k_proj", "attn.key"),
    (r"attention\.v_proj", "attn.value"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
    (r"^(cls_)?classifier", "head"),
    (r"^distillation_classifier", "head_dist"),
)


class PreNormBlock(nnx.Module):
    def __init__(
        self, width: int, heads: int, hidden: int, scaled: bool, epsilon: float, init: Init
    ) -> None:
        self.norm1, self.attn = LayerNorm(width, init, epsilon), SelfAttention(width, heads, init)
        self.norm2, self.mlp = LayerNorm(width, init, epsilon), FeedForward(width, hidden, init)
        self.ls1 = LayerScale(width, init) if scaled else jax.nn.identity
        self.ls2 = LayerScale(width, init) if scaled else jax.nn.identity

    def __call__(self, x: jax.Array, leading: int | None = None) -> jax.Array:
        x = x[:, :leading] + self.ls1(self.attn(self.norm1(x), leading))
        return x + self.ls2(self.mlp(self.norm2(x)))


class VisionTransformer(nnx.Module):
    """Its features are maps of the patches' tokens, `stem` and `layer1` onwards, and `pooled`."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        init: Init,
        width: Count = 192,
        depth: Annotated[Count, Field(le=1000)] = 12,
        heads: Count = 3,
        hidden: Count | None = None,
        patch: Side = 16,
        grid: Side = 14,
        epsilon: Positive = 1e-6,
        layer_scale: bool = False,
        reads: Literal["class", "class_and_mean", "two_tokens", "first_of_two"] = "class",
        antialias: bool = True,
    ) -> None:
        """It holds positions for `grid` × `grid` patches, and resizes them for any other."""
        projection = Conv(layers.image_channels(input_shape), width, patch, init, patch, bias=True)
        if min(input_shape[:2]) < patch:
            raise ValueError(f"it needs images of {patch} pixels or more; set its input_size")
        patch_count = (input_shape[0] // patch) * (input_shape[1] // patch)
        if patch_count > MAX_PATCHES:
            raise ValueError(
                f"patch={patch} gives {patch_count:,} patches, over the limit of {MAX_PATCHES:,}; "
                "lower its input_size"
            )
        self.patch_embed: nnx.Dict = nnx.Dict(proj=projection)
        self.prefix = 1 + ("two" in reads)
        self.grid = grid
        self.reads = reads
        self.antialias = antialias
        self.cls_token = nnx.Param(init.normal((1, 1, width), 0.02))
        self.dist_token = nnx.Param(init.normal((1, 1, width), 0.02)) if self.prefix == 2 else None
        self.pos_embed = nnx.Param(init.normal((1, self.prefix + grid**2, width), 0.02))
        sizes = width, heads, hidden or 4 * width, layer_scale, epsilon
        self.blocks: nnx.List = nnx.List([PreNormBlock(*sizes, init) for _ in range(depth)])
        self.norm = LayerNorm(width, init, epsilon)
        self.head = Linear(2 * width if reads == "class_and_mean" else width, num_classes, init)
        self.head_dist = Linear(width, num_classes, init) if reads == "two_tokens" else None

    def __call__(self, x: jax.Array) -> Outputs:
        patches = self.patch_embed["proj"](x)
        batch, rows, columns, width = patches.shape
        own = [token[...] for token in (self.cls_token, self.dist_token) if token is not None]
        prefix = jnp.broadcast_to(jnp.concatenate(own, 1), (batch, self.prefix, width))
        x = jnp.concatenate([prefix, patches.reshape(batch, -1, width)], 1)
        x += self._positions(rows, columns)
        features = {"stem": patches}
        for number, block in enumerate(self.blocks, start=1):
            before, x = x, block(x)
            features[f"layer{number}"] = x[:, self.prefix :].reshape(patches.shape)

        if self.reads == "class_and_mean":
            x = self.norm(x)
            pooled = jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1)
        else:  # so that the last block's other tokens are computed only if a loss reads them
            x = self.norm(block(before, self.prefix))
            pooled = x[:, 0]
        if self.head_dist is None:
            return Outputs(self.head(pooled), features | {"pooled": pooled})
        return Outputs(
            (self.head(pooled) + self.head_dist(x[:, 1])) / 2, features | {"pooled": x.mean(1)}
        )

    def _positions(self, rows: int, columns: int) -> jax.Array:
        if rows == columns == self.grid:
            return self.pos_embed[...]
        prefix, table = jnp.split(self.pos_embed[0], [self.prefix])
        down, across = (_cubic(self.grid, size, self.antialias) for size in (rows, columns))
        table = table.reshape(self.grid, self.grid, -1)
        table = jnp.einsum("yi,xj,ijc->yxc", down, across, table, precision="highest")
        table = table.reshape(rows * columns, -1).astype(prefix.dtype)
        return jnp.concatenate([prefix, table])[None]


def _cubic(old: int, new: int, antialias: bool) -> np.ndarray:
    """PyTorch's two kinds of bicubic resizing, as a matrix. Only timm antialiases."""
    slope, stretch = (-0.5, max(old / new, 1)) if antialias else (-0.75, 1)
    sources = np.arange(old) if antialias else np.arange(-2, old + 2)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    t = np.abs(centres[:, None] - sources) / stretch
    near, far = ((slope + 2) * t - slope - 3) * t**2 + 1, slope * (((t - 5) * t + 8) * t - 4)
    weights = np.select([t <= 1, t < 2], [near, far]) @ np.eye(old)[sources.clip(0, old - 1)]
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


class VisionTransformers(Family):
    examples = ("vit", "vit_tiny_patch16_224", "deit_small_patch16_224", "vit_small_patch14_dinov2")
    timm_global_pool = "token"

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        pattern = rf"(?:vit|deit)_({'|'.join(SIZES)})(_distilled)?_patch([1-9]\d?)_(\d{{3}}|dinov2)"
        if not (match := re.fullmatch(pattern, name)):
            return VisionTransformer if name == "vit" else None
        (width, depth, heads), patch, is_dino = SIZES[match[1]], int(match[3]), match[4] == "dinov2"
        return functools.partial(
            VisionTransformer,
            width=width,
            depth=depth,
            heads=heads,
            patch=patch,
            grid=(518 if is_dino else int(match[4])) // patch,
            layer_scale=is_dino,
            reads="two_tokens" if match[2] else "class",
        )

    def timm_options(self, name: str, model_args: ConfigFields) -> dict[str, Any] | None:
        factory = self.factory(name)
        if not isinstance(factory, functools.partial):
            return None
        defaults = factory.keywords
        patch = model_args.get_size("patch_size", defaults["patch"])
        default_size = 518 if name.endswith("dinov2") else int(name[-3:])
        image_sides = np.ravel(model_args.get("img_size", default_size))
        grid, *other_grids = {int(side) // patch for side in image_sides}
        if other_grids:
            model_args.reject("img_size")
        model_args.ignore("dynamic_img_size", "strict_img_size")  # any size is accepted here
        width = model_args.get_size("embed_dim", defaults["width"])
        options = {
            "width": width,
            "depth": model_args.get_size("depth", defaults["depth"]),
            "heads": model_args.get_size("num_heads", defaults["heads"]),
            "hidden": int(width * float(model_args.get("mlp_ratio", 4))),
            "patch": patch,
            "grid": grid,
        }
        defaults = defaults | {"hidden": 4 * width}
        return {key: value for key, value in options.items() if value != defaults[key]}

    def from_transformers(self, config: ConfigFields) -> tuple[str, dict[str, Any]] | None:
        model_type = config.get("model_type")
        if model_type not in ("vit", "deit", "dinov2"):
            return None
        is_dinov2 = model_type == "dinov2"
        width = config.get_size("hidden_size", 768)
        head_count = config.get_size("num_attention_heads", 12)
        patch = config.get_size("patch_size", 14 if is_dinov2 else 16)
        config.require(hidden_act="gelu", qkv_bias=True, head_dim=width // head_count)
        config.require_unset("use_swiglu_ffn", "is_causal")
        config.ignore("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
        config.ignore("num_channels", "layerscale_value", "use_mask_token")
        # Only the pooler, the masked-image decoder and the backbone class read these.
        config.ignore("pooler_act", "pooler_output_size", "encoder_stride", "apply_layernorm")
        config.ignore("reshape_hidden_states", "out_features", "out_indices", "stage_names")
        if is_dinov2:
            hidden = int(width * float(config.get("mlp_ratio", 4)))
        else:
            hidden = config.get_size("intermediate_size", 3072)
        class_name, *_ = config.get("architectures") or [""]
        pooling = {
            "Dinov2ForImageClassification": "class_and_mean",
            "DeiTForImageClassificationWithTeacher": "two_tokens",
        }
        return "vit", {
            "width": width,
            "depth": config.get_size("num_hidden_layers", 12),
            "heads": head_count,
            "hidden": hidden,
            "patch": patch,
            "grid": config.get_size("image_size", 224) // patch,
            "epsilon": config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
            "layer_scale": is_dinov2,
            "reads": pooling.get(class_name, "first_of_two" if model_type == "deit" else "class"),
            "antialias": False,
        }

    def normalize_key(self, key: str) -> str:
        for pattern, replacement in _KEY_RULES:
            key = re.sub(pattern, replacement, key)
        return key

    def own_tensors(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], outputs: int
    ) -> dict[str, Any]:
        arrays = with_joined_qkv({self.normalize_key(key): x for key, x in tensors.items()})
        return {key: x for key, x in arrays.items() if not key.startswith(("pooler", "mask_token"))}
