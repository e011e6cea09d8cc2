"""The motorcycle scene that ships with scikit-image.

It is from the Middlebury 2014 stereo data: D. Scharstein, H. Hirschmüller, Y. Kitajima,
G. Krathwohl, N. Nesic, X. Wang and P. Westling, "High-resolution stereo datasets with
subpixel-accurate ground truth", GCPR 2014.
"""

import numpy as np
from skimage.data import stereo_motorcycle

# The calibration at this resolution, in pixels, and the distance between the cameras in metres.
FOCAL_LENGTH = 994.978
PRINCIPAL_POINT = (254.877, 311.193)
DISPARITY_OFFSET = 31.086
BASELINE = 0.193001


def points() -> tuple[np.ndarray, np.ndarray]:
    """The measured surface as `[343274, (x, y, z)]` in metres, and each point's (row, column)."""
    disparity = stereo_motorcycle()[2]
    measured = np.isfinite(disparity)
    pixels = np.argwhere(measured)
    depth = FOCAL_LENGTH * BASELINE / (disparity[measured] + DISPARITY_OFFSET)
    down, right = ((pixels - PRINCIPAL_POINT) * depth[:, None] / FOCAL_LENGTH).T
    return np.column_stack([right, down, depth]).astype(np.float32), pixels
