"""The rows for training steps of whole models, under plain `T.jit`."""

from functools import partial

from benchmarks.models import gpt, steps
from benchmarks.row import Row
from benchmarks.targets import AtMost, Faster

_NO_MORE_MEMORY = AtMost(1, "memory")


def model_rows() -> list[Row]:
    def row(name: str, model: steps.Model, peer: str, target: Faster | AtMost) -> Row:
        measure = steps.peak_memory if isinstance(target, AtMost) else steps.speed
        return Row(name, "cuda", peer, target, {model.size: partial(measure, "cuda", model, peer == "torch.compile")})

    return [
        row("cuda-gpt2-step", gpt.GPT2, "torch.compile", Faster(1)),
        row("cuda-gpt2-memory", gpt.GPT2, "torch.compile", _NO_MORE_MEMORY),
        row("cuda-gpt2-memory", gpt.GPT2, "PyTorch", _NO_MORE_MEMORY),
    ]
