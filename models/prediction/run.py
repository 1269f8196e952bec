"""`predict`: from files to files, with decoding and writing beside the network."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..extras import require
from ..factory import trained_network
from ..files import StrPath, as_paths, remove_unfinished
from ..media.listing import counting_skipped
from ..media.outputs import protect_inputs
from ..threads import attempt
from .photos import predict_photos
from .plan import is_video, plan
from .predictor import Predictor
from .videos import predict_video


def predict(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    model: str | None = None,
    weights: StrPath | None = None,
    options: dict[str, Any] | None = None,
    mask: bool = False,
    overlay: bool = False,
    cutout: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **predictor_options: Any,
) -> list[Path]:
    """Writes a map for each photo and video of `inputs` into the folder `output`.

    Returns the files written. If some inputs fail, the rest are done, and then an
    `ExceptionGroup` names each failure. The network may run on other threads, which a
    `pdconv.backend` block does not reach; a `Predictor` runs on its caller's.

    Args:
        model: The network's name. By default the one in `weights`, or else SDNet.
        weights: A weights file. By default those that ship with the network.
        options: The network's options, for an authors' checkpoint, which records none.
        mask, overlay, cutout: Further pictures to write beside each map.
        overwrite: Replace files in `output` that pdconv did not write. Never an input.
        predictor_options: `device`, `size`, `controlnet`, `batch_size` and `precision`, as for
            `Predictor`.
    """
    wanted = {"map": True, "mask": mask, "overlay": overlay, "cutout": cutout}
    kinds = [kind for kind in wanted if wanted[kind]]
    with counting_skipped() as skipped:
        jobs = plan(as_paths(inputs), Path(output), kinds, overwrite, skipped)
        outputs = [path for job in jobs for path in job.outputs.values()]
        protect_inputs(outputs, as_paths(weights or []))
        photos = [job for job in jobs if not is_video(job.source)]
        videos = [job for job in jobs if is_video(job.source)]
        if videos:
            require("av", "video")
        predictor = Predictor(trained_network(model, weights, options), **predictor_options)
        Path(output).mkdir(parents=True, exist_ok=True)
        for folder in {Path(output), *(path.parent for path in outputs)}:
            remove_unfinished(folder)

        faults = predict_photos(predictor, photos, progress) if photos else []
        for job in videos:
            if fault := attempt(lambda video: predict_video(predictor, video, progress), job):
                faults.append(fault)
    if faults:
        raise ExceptionGroup(f"{len(faults)} of {len(jobs)} inputs failed", faults)
    return outputs
