"""Runs scikit-learn's PCA on a tensor of handwritten digits, and draws them along their first two components."""

import os
import sys

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs it for other arrays than NumPy's, and SciPy reads it on import

import sklearn
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import options
import tensor as T

COMPONENTS = 4


def draw(points: T.Tensor, labels, pca: PCA, title: str) -> Figure:
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    grid = figure.add_gridspec(COMPONENTS, 2, width_ratios=(5, 1))
    axes = figure.add_subplot(grid[:, 0], title=title, xlabel="Component 1", ylabel="Component 2")
    dots = axes.scatter(*points[:, :2].numpy().T, c=labels, cmap="tab10", s=9)
    axes.legend(*dots.legend_elements(), title="Digit", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for row, (component, share) in enumerate(zip(pca.components_, pca.explained_variance_ratio_, strict=True)):
        axes = figure.add_subplot(grid[row, 1], title=f"{row + 1}: {share:.1%}", xticks=[], yticks=[])
        axes.imshow(component.reshape(8, 8).numpy(), cmap="RdBu", vmin=-0.4, vmax=0.4)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = options.parser_with_device(__doc__)
    parser.add_argument("--output", default="pca.png", help="the picture (default: %(default)s)")
    given = parser.parse_args(arguments)

    pixels, labels = load_digits(return_X_y=True)
    with sklearn.config_context(array_api_dispatch=True):
        pca = PCA(COMPONENTS, svd_solver="full")
        points = pca.fit_transform(T.asarray(pixels, dtype=T.float32, device=given.device))

    share = pca.explained_variance_ratio_.sum()
    summary = f"{COMPONENTS} components hold {share:.2%} of the variance, on {points.device}"
    print(summary)
    try:
        draw(points, labels, pca, summary).savefig(given.output, dpi=150)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot write {given.output}: {error}")
    print(f"Wrote {given.output}.")


if __name__ == "__main__":
    main()
