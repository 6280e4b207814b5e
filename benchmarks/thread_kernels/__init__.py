"""Users' programs with a thread for each item, written the plain way, against the same programs in Numba.

`CASES[name](is_small=True)` gives a `Case`: a kernel, its grid and its arguments. Only `Case.peer` needs Numba.
"""

from benchmarks.thread_kernels import grids, images, layouts, particles, points, rays, rows, sparse, whole_rows
from benchmarks.thread_kernels.case import Workload

# The rows of the geometric mean, each with its full size and its small one.
SUITE = {
    "heat3d": Workload(grids.heat3d, (350, 350, 350), (7, 9, 11)),
    "lbm-d2q9": Workload(grids.lbm_d2q9, (1200, 1600), (9, 13)),
    "rgb-blur5": Workload(images.rgb_blur5, (1080, 1920), (9, 13)),
    "rgb-median3": Workload(images.rgb_median3, (720, 1280), (9, 13)),
    "histogram": Workload(images.histogram, (8192, 8192), (31, 33)),
    "bilinear-warp": Workload(images.bilinear_warp, (2160, 3840), (9, 13)),
    "kmeans-assign": Workload(points.kmeans_assign, (400_000, 32, 16), (101, 5, 16)),
    "pairwise": Workload(points.pairwise, (2400, 64), (19, 64)),
    "monte-carlo": Workload(particles.monte_carlo, (200_000, 64), (1001, 4)),
    "lennard-jones": Workload(particles.lennard_jones, (44**3,), (7**3,)),
    "mpm-p2g": Workload(particles.mpm_p2g, (1_500_000, 256), (301, 16)),
    "ode-rk4": Workload(particles.ode_rk4, (20_000, 500), (21, 20)),
    "bvh-camera-rays": Workload(rays.camera_rays, (160_000, 16_384), (144, 32)),
    "bvh-bounced-rays": Workload(rays.bounced_rays, (160_000, 16_384), (144, 32)),
    "rolling-mean": Workload(rows.rolling_mean, (8192, 4096), (37, 50)),
    "rolling-mean-few-rows": Workload(rows.rolling_mean, (32, 1_000_000), (3, 50)),
    "tridiagonal": Workload(rows.tridiagonal, (16_384, 512), (37, 20)),
    "edit-distance": Workload(rows.edit_distance, (20_000, 100), (21, 12)),
    "dtw": Workload(rows.dtw, (4096, 128), (21, 12)),
    "csr-even": Workload(sparse.csr_even, (1_500_000, 27), (50, 27)),
    "csr-power-law": Workload(sparse.csr_power_law, (1_500_000,), (50,)),
}
# These are reported, and are outside the mean.
LAYOUTS = {
    "stencil-fortran": Workload(layouts.stencil_fortran, (4001, 4099), (19, 37)),
    "stencil-transposed": Workload(layouts.stencil_transposed, (4001, 4099), (19, 37)),
    "short-last-axis": Workload(layouts.short_last_axis, (2160, 3840, 3), (9, 13, 3)),
}
WHOLE_ROWS = {
    "rows-pairwise": Workload(whole_rows.pairwise, (2400, 64), (19, 64)),
    "rows-kmeans-assign": Workload(whole_rows.kmeans_assign, (400_000, 32, 16), (101, 5, 16)),
    "rows-standardise": Workload(whole_rows.standardise, (65_536, 256), (19, 21)),
    "rows-diffusion": Workload(whole_rows.diffusion, (4096, 256, 100), (19, 21, 3)),
    "rows-csr": Workload(whole_rows.csr, (1_500_000, 27), (50, 27)),
}
CASES = SUITE | LAYOUTS | WHOLE_ROWS
