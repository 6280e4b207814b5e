"""Serves a page that trains the digits network in the visitor's browser, and classifies what they draw."""

import argparse
import contextlib
import functools
import http.server
import shutil
import sys
from pathlib import Path

import digits
import tensor as T
from tensor import nn

PAGE = Path(__file__).with_suffix(".html")


def export(folder: Path) -> None:
    T.manual_seed(0)
    images, held_images, labels, held_labels = digits.dataset()
    model = digits.network()
    optimiser = T.optim.AdamW(model.parameters(), lr=digits.PEAK_RATE)

    def train() -> dict[str, T.Tensor]:
        batch = T.randint(0, len(images), (digits.BATCH,))
        optimiser.zero_grad()
        loss = nn.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimiser.step()
        return {"loss": loss}

    @T.no_grad()
    def score() -> dict[str, T.Tensor]:
        return {"accuracy": T.mean(model.eval()(held_images).argmax(axis=1) == held_labels)}

    @T.no_grad()
    def classify(image: T.Tensor) -> dict[str, T.Tensor]:
        return {"probabilities": nn.softmax(model.eval()(image[None, None])[0])}

    T.export({"train": train, "score": score, "classify": (classify, held_images[0, 0])}, to=folder / "model")
    shutil.copyfile(PAGE, folder / PAGE.name)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default="digits-page", help="the folder to write (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    parser.add_argument("--no-serve", action="store_true", help="only write the folder, for any static host")
    given = parser.parse_args(arguments)
    try:
        export(given.to)
        print(f"Wrote {given.to}.")
        if not given.no_serve:
            serve(given.to, given.port)
    except (OSError, OverflowError) as error:
        sys.exit(str(error))


def serve(folder: Path, port: int) -> None:
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", port), handler) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        print(
            f"Open http://localhost:{server.server_port}/{PAGE.name} in a browser with WebGPU. Ctrl-C stops the server."
        )
        server.serve_forever()


if __name__ == "__main__":
    main()
