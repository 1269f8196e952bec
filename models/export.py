"""Export to ONNX."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor

from pdconv import fold

from .extras import require
from .files import StrPath, atomic_path
from .networks.network import Network
from .storage import describe

OPSET = 19  # the first with DeformConv
TOLERANCE = 1e-3  # of the largest logit, or of 1 if that is smaller


def export_onnx(model: Network, path: StrPath) -> float:
    """Writes the folded network in fp32, for any batch, size and clip length.

    The file replaces `path` only once ONNX Runtime has reproduced the network's logits with it, on
    inputs of other shapes than the traced one. Returns the largest difference seen.
    """
    description = describe(model)
    require("onnxscript", "export")
    require("onnxruntime", "export")
    passes = require("onnx_ir.passes.common", "export")
    with atomic_path(path) as temporary:
        original = deepcopy(model).to("cpu", torch.float32).eval()
        axes = [*["frames"] * model.takes_clips, "height", "width"]
        dynamic = {0: "batch"} | dict(enumerate(axes, 2))
        program = torch.onnx.export(
            fold(original),
            (_noise(model, 2, 3, 96, 128),),
            input_names=["input"],
            output_names=["logits"],
            dynamic_shapes=(dynamic,),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        # The exporter notes each node's source file, which would publish the user's paths.
        passes.ClearMetadataAndDocStringPass()(program.model)
        program.model.metadata_props["pdconv"] = description
        program.save(temporary, external_data=False)
        return _verify(original, temporary)


def _verify(model: Network, path: Path) -> float:
    runtime = require("onnxruntime", "export")
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    largest = 0.0
    for x in (_noise(model, 1, 1, model.min_size, 48), _noise(model, 3, 2, 53, 43)):
        with torch.no_grad():
            expected = model(x)
        found = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
        error = (
            (found - expected).abs().max().item() if found.shape == expected.shape else torch.inf
        )
        if not error <= TOLERANCE * max(expected.abs().max().item(), 1):
            raise RuntimeError(
                f"ONNX Runtime's logits differ from {model.name}'s by {error:.3g} on an input of "
                f"shape {tuple(x.shape)}, so nothing was written"
            )
        largest = max(largest, error)
    return largest


def _noise(model: Network, batch: int, frames: int, rows: int, columns: int) -> Tensor:
    shape = (batch, 3, *[frames] * model.takes_clips, rows, columns)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
