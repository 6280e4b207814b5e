"""The rows for training steps of whole models, under plain `T.jit`."""

from functools import partial

from benchmarks.models import first_step, gpt, resnet, steps
from benchmarks.models.steps import COMPILED, EAGER, GRAPHED
from benchmarks.row import Cases, Row
from benchmarks.targets import AtMost, Faster

_NO_MORE_MEMORY, _A_FIFTH_MORE = AtMost(1, "memory"), AtMost(1.2, "memory")


def model_rows() -> list[Row]:
    def row(name: str, model: steps.Model, peer: str, target: Faster | AtMost, device: str = "cuda") -> Row:
        measure = steps.peak_memory if isinstance(target, AtMost) else steps.speed
        return Row(name, device, peer, target, {model.size: partial(measure, device, model, peer)})

    first_steps: Cases = {
        name: partial(first_step.against_budget, "cuda", model)
        for name, model in [("GPT-2", "gpt:GPT2"), ("ResNet-18", "resnet:ON_A_GPU")]
    }
    return [
        row("cuda-gpt2-step", gpt.GPT2, COMPILED, Faster(1)),
        row("cuda-gpt2-memory", gpt.GPT2, COMPILED, _NO_MORE_MEMORY),
        row("cuda-gpt2-memory", gpt.GPT2, EAGER, _NO_MORE_MEMORY),
        row("resnet-step", resnet.ON_THE_CPU, EAGER, Faster(0.9), "cpu"),
        row("resnet-memory", resnet.ON_THE_CPU, EAGER, _A_FIFTH_MORE, "cpu"),
        row("cuda-resnet-step", resnet.ON_A_GPU, GRAPHED, Faster(0.9)),
        row("cuda-resnet-step", resnet.ON_A_GPU, COMPILED, Faster(0.9)),
        row("cuda-resnet-memory", resnet.ON_A_GPU, EAGER, _A_FIFTH_MORE),
        Row("cuda-first-step", "cuda", f"{first_step.BUDGET_SECONDS} s", AtMost(1), first_steps, cores_for_target=16),
    ]
