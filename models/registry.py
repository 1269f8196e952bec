"""The networks by name."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .networks.ddnet import DDNet
from .networks.network import Network, Preprocessing
from .networks.pidinet import PiDiNet
from .networks.sdnet import SDNet
from .networks.stdnet import STDNet


class Entry(NamedTuple):
    """The constructor's positional arguments are what the name means. The rest are its options."""

    constructor: Callable[..., Network]
    preprocessing: Preprocessing


_OWN_SIZE = Preprocessing()
_CLIPS = Preprocessing(256, clip_length=8)

_ENTRIES = {
    "sdnet": Entry(partial(SDNet, False), Preprocessing(320)),
    "sdnet-a": Entry(partial(SDNet, True, norm=True), Preprocessing(384)),
    "stdnet": Entry(partial(STDNet, "sdnet"), _CLIPS),
    "stdnet-a": Entry(partial(STDNet, "sdnet-a"), _CLIPS),
    "stdnet-eff": Entry(partial(STDNet, "efficientnet"), _CLIPS),
    "ddnet": Entry(DDNet, Preprocessing(224)),
    "pidinet": Entry(partial(PiDiNet, 60, 24), _OWN_SIZE),
    "pidinet-small": Entry(partial(PiDiNet, 30, 12), _OWN_SIZE),
    "pidinet-tiny": Entry(partial(PiDiNet, 20, 8), _OWN_SIZE),
    "pidinet-l": Entry(partial(PiDiNet, 60, None), _OWN_SIZE),
    "pidinet-small-l": Entry(partial(PiDiNet, 30, None), _OWN_SIZE),
    "pidinet-tiny-l": Entry(partial(PiDiNet, 20, None), _OWN_SIZE),
}


def names() -> list[str]:
    """The names that `create` takes."""
    return list(_ENTRIES)


def finds_edges(name: str) -> bool:
    """Whether the network marks edges. The others mark salient objects."""
    return name.startswith("pidinet")


def resolve_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """All of the network's options, with defaults for those not given, as JSON holds them."""
    if name not in names():
        raise ValueError(f"there is no network {name!r}: choose from {', '.join(names())}")
    parameters = inspect.signature(_ENTRIES[name].constructor).parameters
    for option in options:
        if option not in parameters:
            raise ValueError(
                f"{name} has no option {option!r}: it has {', '.join(parameters) or 'none'}"
            )
    defaults = {option: parameter.default for option, parameter in parameters.items()}
    return json.loads(json.dumps(defaults | options))


def build(name: str, options: dict[str, Any]) -> Network:
    """The network with random weights."""
    options = resolve_options(name, options)
    model = _ENTRIES[name].constructor(**options)
    model.name = name
    model.options = options
    model.preprocessing = _ENTRIES[name].preprocessing
    return model
