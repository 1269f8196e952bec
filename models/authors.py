"""Reads the checkpoints that the networks' authors released."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from .formats import TRAINING_CHECKPOINT, WEIGHTS_SUFFIX, State, read_torch_file
from .networks.backbone import BRANCHES

# The weight of a 3x3 kernel, counted row by row, that each difference convolution never uses.
IDLE_WEIGHTS = {"central": 4, "angular": 4, "radial": 0}
IDLE = 1e-12  # Weight decay leaves about 1e-39 there, and a weight in use is about 0.1.

# Their keys become ours by applying each of these in turn.
_RENAMES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^module\.", ""),
    (r"^init_block\.weight", "init_block.conv.0.weight"),
    (r"^init_block\.conv\.(\d)\.weight", r"init_block.weights.\1"),
    (r"^init_block", "backbone.stem.layer"),
    # Blocks
    (r"^(block..\d)\.conv1\.weight", r"\1.conv1.0.weight"),
    (r"^(block..\d)\.conv1\.(\d)\.weight", r"\1.depthwise.weights.\2"),
    (r"^(block..\d)\.scales", r"\1.depthwise.scales"),
    (r"^(block..\d)\.bn0", r"\1.input_norm"),
    (r"^(block..\d)\.bn1", r"\1.depthwise.norms"),
    (r"^(block..\d)\.conv2", r"\1.pointwise"),
    (r"^block(\d)_(\d)", lambda m: f"backbone.stages.{int(m[1]) - 1}.{int(m[2]) - 1}"),
    (r"\.scales$", ".logits"),
    # Attention modules
    (r"\.conv_pre\.", ".narrow.conv."),
    (r"\.conv_proj\.", ".widen.conv."),
    (r"\.transformer\.", ".layers."),
    (r"\.attn\.qkv_proj\.", ".attention.qkv."),
    (r"\.attn\.out_proj\.", ".attention.output."),
    (r"\.mlp\.0\.", ".mlp.conv."),
    # Decoders
    (r"^dilations\.(\d)", r"refiners.cdcms.\1"),
    (r"^attentions\.(\d)", r"refiners.csams.\1"),
    (r"^conv_reduces\.(\d)\.conv", r"head.merges.\1"),
    (r"^classifier", "head.mix"),
    (r"^project1\.(\d)", r"stages.\1.project"),
    (r"^project2\.(\d)", r"stages.\1.merge"),
    (r"^global_spatial\.(\d)", r"stages.\1.spatial"),
    (r"^global_temporal\.(\d)\.project2", r"stages.\1.temporal.project"),
    (
        r"^global_temporal\.(\d)\.tdc(\d)",
        lambda m: f"stages.{m[1]}.temporal.mixer.{int(m[2]) - 1}.layer",
    ),
    (r"\.convs\.(\d)\.weight", r".weights.\1"),
    (r"^attention\.(\d)", r"stages.\1.csam"),
    (r"^project_final\.conv", "head.merges.0"),
    (r"(cdcms\.\d|csams\.\d|spatial|csam)\.conv1(\.conv)?\.", r"\1.reduce."),
    (r"(csams\.\d|csam)\.conv2\.", r"\1.score."),
    (r"\.conv_dils\.", ".dilated."),
    (r"\.conv2_(\d)\.", lambda m: f".dilated.{int(m[1]) - 1}."),
    # DDNet
    (r"^(custom_model\.(1|.*\.norm\d?))\.", r"\1.norm."),
    (r"^custom_model\.([01])\.", r"backbone.stem.\1."),
    (r"^custom_model\.4\.", "backbone.stages.0."),
    (r"^custom_model\.([56])\.", lambda m: f"backbone.stages.1.{int(m[1]) - 5}."),
    (r"^layer1\.0\.", "narrow."),
    (r"^deform(\d)\.(conv\.)?", lambda m: f"deformable.{int(m[1]) - 1}."),
    (r"^deconv([123])\.", lambda m: f"head.{('first', 'second', 'third')[int(m[1]) - 1]}."),
]


def read_checkpoint(path: Path) -> State:
    """The file's tensors under our names."""
    content = read_torch_file(path)
    if isinstance(content, dict):
        if content.get("format") == TRAINING_CHECKPOINT:
            raise ValueError(
                f"{path} is for resuming a run: give the weights{WEIGHTS_SUFFIX} beside it"
            )
        content = content.get("state_dict", content)
    if not (isinstance(content, dict) and content) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
    ):
        raise ValueError(f"{path} does not hold a network's weights")
    state = {_rename(key): value for key, value in content.items()}
    if "head.mix.weight" in state:  # in PiDiNet, the same keys are the side outputs
        state = {key.replace("head.merges", "head.sides"): value for key, value in state.items()}
    _join_predictors(state)
    return state


def check_branches(path: Path, backbone: nn.Module, given: str | None) -> None:
    """Refuses a PiDiNet that would run with other operators than it was trained with.

    The keys are the same for all operators, but weight decay empties the weights that they leave
    idle. Full ones prove nothing, as not every run has weight decay: then only the user knows.
    """
    kernels = [p for name, p in backbone.named_parameters() if ".depthwise.weights." in name]
    # The stem is the first layer of the order. Rounding errors keep its idle weights from decaying.
    order = [kinds[0] for kinds in BRANCHES["pidinet"] * 4][1:]
    expected = {(layer, IDLE_WEIGHTS[kind]) for layer, kind in enumerate(order) if kind != "conv"}
    idle = set()
    for layer, kernel in enumerate(kernels):
        is_empty = kernel.flatten(2).abs().amax((0, 1)) < IDLE
        if is_empty.all():  # A layer that has died shows nothing.
            expected -= {(layer, weight) for weight in IDLE_WEIGHTS.values()}
        else:
            idle |= {(layer, weight) for weight in IDLE_WEIGHTS.values() if is_empty[weight]}
    if not idle <= expected:
        raise ValueError(f"{path} was trained with its operators in another order than PiDiNet's")
    if idle and given not in (None, "pidinet"):
        raise ValueError(f"{path} was trained with difference convolutions, not branches={given}")
    if given is None and not (idle and idle == expected):
        raise ValueError(
            f"{path} does not show which convolutions it was trained with. Give --option "
            "branches=baseline for plain ones, as in the authors' baseline, or "
            "--option branches=pidinet for difference convolutions"
        )


def _join_predictors(state: State) -> None:
    """DDNet's offsets are nine dy and then nine dx. Ours alternate, and the mask follows them."""
    for key in [key for key in state if ".p_conv." in key]:
        planar = state[key]
        mask = state.get(key.replace("p_conv", "m_conv"))
        if mask is not None and planar.shape == (18, *mask.shape[1:]) and mask.dim():
            offsets = planar.unflatten(0, (2, 9)).transpose(0, 1).flatten(0, 1)
            state[key.replace("p_conv", "predictor")] = torch.cat([offsets, mask])
            del state[key], state[key.replace("p_conv", "m_conv")]


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key
