"""Scoring files of saliency maps, on every core."""

from collections.abc import Iterator
from itertools import groupby

from ..media import images
from ..media.codings import find_coding
from ..media.maps import find_white
from ..media.masks import Coding, read_mask
from ..memory import naming_memory_faults
from ..notices import counted, notify
from ..threads import each_image
from .pairs import Case, raise_faults, read_fitted_map
from .reports import Report
from .scores import Measures, measures_for, scores


def score_saliency_files(
    cases: list[Case], given: Coding, names: list[str], curve: bool, resize: bool, progress: bool
) -> Report:
    """The scores in `names`, and precision and recall if the `curve` is wanted."""
    from . import metrics  # It needs the extra, and takes a second to import.

    needed = measures_for(names) | ({"precision", "recall"} if curve else set())
    masks = [case.mask for case in cases]
    coding = find_coding(masks, given, progress, blank_allowed=len(masks) == 1)
    white = find_white(case.prediction for case in cases)
    if ours := sum(map(images.is_our_png, masks)):
        notify(f"pdconv predict wrote {ours:,} of the masks; are the folders in the right order?")
    by_image = {}
    faults: list[Exception] = []
    blank = []

    def measure(case: Case) -> Measures | None:
        with naming_memory_faults(case.prediction):
            mask = read_mask(case.mask, coding)
            prediction = read_fitted_map(case, mask.levels, white, resize)
            blank.append(not prediction.any())
            if mask.ignored is not None and mask.ignored.all():
                return None
            return metrics.measure(prediction, mask, needed)

    def weigh(case: Case) -> int:
        return images.decoded_bytes(case.mask)

    def measured() -> Iterator[tuple[Case, Measures]]:
        for case, result in each_image("scoring", measure, cases, progress, weigh):
            if isinstance(result, Exception):
                faults.append(result)
            elif result is not None:
                by_image[case.name] = scores(result, names)
                yield case, result

    shots = groupby(measured(), key=lambda item: item[0].shot)
    mean = metrics.average(metrics.average(m for _, m in shot) for _, shot in shots)
    raise_faults(faults, cases)
    if len(blank) > 1 and all(blank):
        notify("every map is black all over; a 16-bit colour image is read by its upper 8 bits")
    if unscored := len(cases) - len(by_image):
        notify(f"left out {counted(unscored, 'mask')} in which every pixel is ignored")
    return Report(scores(mean, names), by_image, mean)
