"""Makes our layers leaves of `torch.fx` graphs."""

from torch import fx, nn


def as_leaf(module: nn.Module, input: fx.Proxy) -> fx.Proxy:
    """Has `torch.fx.symbolic_trace` record a call of `module`, as it does for `nn.Conv2d`."""
    tracer = input.tracer
    path = tracer.path_of_module(module) if isinstance(tracer, fx.Tracer) else ""
    if not path:
        raise TypeError("torch.fx traces a pdconv layer only as a submodule, or once it is folded")
    return tracer.create_proxy("call_module", path, (input,), {})
