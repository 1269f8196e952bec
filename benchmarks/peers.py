"""The inference runtimes that compete with us on a folded network, in fp32 on the CPU."""

import os
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

Runtime = Callable[[Tensor], Tensor]


def refusal(package: str) -> str | None:
    """Why this peer must not be imported or timed here."""
    for needed in (package, "onnxscript"):
        if find_spec(needed) is None:
            return f"{needed} is not installed: run pip install 'pdconv[peers]'"
    if package == "openvino" and find_spec("openvino_telemetry") is not None:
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


def openvino(graph: bytes) -> Runtime:
    _admit("openvino")
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # it takes bf16 wherever the processor has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    core = openvino.Core()
    request = core.compile_model(core.read_model(graph), "CPU", settings).create_infer_request()
    shared = {"share_inputs": True, "share_outputs": True}
    return lambda x: torch.from_numpy(request.infer([x.numpy()], **shared)[0])


def onnx_runtime(graph: bytes) -> Runtime:
    _admit("onnxruntime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


PEERS = {"OpenVINO": ("openvino", openvino), "ONNX Runtime": ("onnxruntime", onnx_runtime)}
