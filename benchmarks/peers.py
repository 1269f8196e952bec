"""The inference runtimes that compete with us on a folded network, on the CPU."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, nn

Runtime = Callable[[Tensor], Tensor]


class Peer(NamedTuple):
    packages: tuple[str, ...]
    load: Callable[[bytes, Tensor], Runtime]  # takes the ONNX graph and a typical input
    rounds: bool = False  # whether it may compute in less than fp32


def refusal(*packages: str) -> str | None:
    """Why a peer that needs these must not be imported or timed here."""
    for needed in (*packages, "onnxscript"):
        if find_spec(needed) is None:
            return f"{needed} is not installed: run pip install 'pdconv[peers]'"
    if "openvino" in packages and find_spec("openvino_telemetry") is not None:
        return "importing it would send telemetry: run pip uninstall openvino-telemetry"
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < torch.get_num_threads():
        return "its threads would inherit this one's few cores: unset OMP_PROC_BIND"
    return None


def export(folded: nn.Module, x: Tensor) -> bytes:
    """For this one shape, which lets the runtimes optimise the most."""
    program = torch.onnx.export(folded, (x,), input_names=["x"], dynamo=True, verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def _admit(package: str) -> None:
    if reason := refusal(package):
        raise RuntimeError(f"{package} cannot run: {reason}")


def openvino(graph: bytes, x: Tensor, precision: str = "default") -> Runtime:
    """By default it takes bf16 wherever the processor has it."""
    _admit("openvino")
    import openvino

    settings: dict[str, object] = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    core = openvino.Core()
    model = core.read_model(graph)
    if precision == "fp32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    if precision == "int8":
        import nncf

        model = nncf.quantize(model, nncf.Dataset([x.numpy()]), subset_size=1)
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return lambda x: torch.from_numpy(request.infer([x.numpy()], **shared)[0])


def onnx_runtime(graph: bytes, x: Tensor) -> Runtime:
    _admit("onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


PEERS = {
    "OpenVINO at its defaults": Peer(("openvino",), openvino, rounds=True),
    "OpenVINO in int8": Peer(
        ("openvino", "nncf"), partial(openvino, precision="int8"), rounds=True
    ),
    "OpenVINO in fp32": Peer(("openvino",), partial(openvino, precision="fp32")),
    "ONNX Runtime in fp32": Peer(("onnxruntime",), onnx_runtime),
}
