"""`evaluate`: scoring a folder of maps, and writing the reports."""

from collections.abc import Iterable
from pathlib import Path

from ..files import StrPath
from ..media.listing import counting_skipped
from ..media.masks import GivenValues, given_coding
from ..media.outputs import check_named_output
from .edge_files import score_edge_files
from .edges import THRESHOLDS, check_thresholds
from .pairs import pair_up
from .reports import write_plot, write_table
from .saliency_files import score_saliency_files
from .scores import SCORES


def evaluate(
    predictions: StrPath,
    masks: StrPath,
    *,
    metrics: str | Iterable[str] | None = None,
    object_values: GivenValues = None,
    ignore_values: GivenValues = None,
    edges: bool = False,
    thresholds: int | None = None,
    suppression: bool = True,
    per_image: StrPath | None = None,
    plot: StrPath | None = None,
    resize: bool = False,
    progress: bool = True,
) -> dict[str, float]:
    """Scores the maps in the folder `predictions` against their namesakes in `masks`.

    Each subfolder is a video, which is averaged first and then counts as one image does. Returns
    `s_measure`, `max_f`, `mean_f`, `adaptive_f`, `weighted_f`, `max_e`, `mean_e`, `mae`, `images`.
    With `edges`, it pools all of the images and returns `ods`, `ois`, `images`.

    Args:
        metrics: The saliency scores to compute, if not all of them.
        object_values, ignore_values: The masks' values that are the object, and that do not
            count, where the masks do not show it: numbers, ranges as "1-20" or "#rrggbb".
        edges: The maps are of edges, and `masks` holds BSDS's `.mat` files or pictures of edges.
        thresholds: How many thresholds to try on edge maps, if not 99.
        suppression: Keep only the maxima across each edge. Turn it off for maps that are thin.
        per_image: A CSV file to write each image's scores to.
        plot: A PNG, SVG or PDF file to draw the precision-recall curve in.
        resize: Resize a map that differs in size from its mask, which is otherwise an error.
    """
    if edges and any(given is not None for given in (metrics, object_values, ignore_values)):
        raise ValueError("--metrics, --object-values and --ignore-values do not go with --edges")
    if not edges and (thresholds is not None or not suppression):
        raise ValueError("--thresholds and --no-suppression need --edges")
    thresholds = THRESHOLDS if thresholds is None else thresholds
    check_thresholds(thresholds)
    names = _saliency_scores(metrics)
    coding = given_coding(object_values, ignore_values)
    with counting_skipped() as skipped:
        cases = pair_up(Path(predictions), Path(masks), skipped, edges)
        for path, suffixes in ((per_image, (".csv",)), (plot, (".png", ".svg", ".pdf"))):
            if path is not None:
                check_named_output(Path(path), suffixes, (f for case in cases for f in case[1:]))
        if edges:
            report = score_edge_files(cases, thresholds, suppression, resize, progress)
        else:
            report = score_saliency_files(cases, coding, names, plot is not None, resize, progress)
    if per_image is not None:
        write_table(Path(per_image), report.by_image)
    if plot is not None:
        write_plot(Path(plot), report.curves["precision"], report.curves["recall"])
    return report.scores | {"images": len(report.by_image)}


def _saliency_scores(metrics: str | Iterable[str] | None) -> list[str]:
    if metrics is None:
        return list(SCORES)
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not names or not set(names) <= SCORES.keys():
        raise ValueError(f"metrics takes {', '.join(SCORES)}, not {names}")
    return names
