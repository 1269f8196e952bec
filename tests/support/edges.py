"""Edge labels for tests."""

import numpy as np
from scipy.io import savemat


def write_boundaries(path, people):
    """A file in the form of BSDS500's, from each person's (H, W) drawing."""
    cells = np.empty((1, len(people)), object)
    cells[0] = [{"Boundaries": np.asarray(drawing, np.uint8)} for drawing in people]
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"groundTruth": cells}, do_compression=True)
    return path
