"""Makes our layers leaves of `torch.fx` graphs."""

from typing import Any

from torch import fx, nn

from ..held import is_plain


def as_leaf(module: nn.Module, input: fx.Proxy, *others: Any, **options: Any) -> Any:
    """Has `torch.fx.symbolic_trace` record a call of `module`, as it does for `nn.Conv2d`."""
    tracer = input.tracer
    path = tracer.path_of_module(module) if isinstance(tracer, fx.Tracer) else ""
    if not path:
        raise TypeError("torch.fx traces a pdconv layer only as a submodule, or once it is folded")
    if not is_plain(module, type(module).forward):
        raise TypeError(f"torch.fx would run the hooks of {path} twice: add them after tracing")
    return tracer.create_proxy("call_module", path, (input, *others), options)
