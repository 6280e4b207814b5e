import pytest

import kernelpy as kp
import tensor as T
from tensor.optim import lr_scheduler
from tests.support.pytorch import torch

STEPS = 20
METRICS = [5, 4, 4, 4.5, 4, 3.9999, 4, 3, 3, 3, 6, 6, 6, 6, 2, 2, 2, 2, 2, 2]

# Each takes the module of schedules, ours or PyTorch's, and an optimiser with two groups.
SCHEDULES = {
    "lambda": lambda m, o: m.LambdaLR(o, [lambda n: 1 / (n + 2), lambda n: n]),
    "multiplicative": lambda m, o: m.MultiplicativeLR(o, lambda n: 0.9),
    "step": lambda m, o: m.StepLR(o, 3),
    "milestones": lambda m, o: m.MultiStepLR(o, [0, 4, 4, 12], 0.5),
    "constant": lambda m, o: m.ConstantLR(o),
    "linear": lambda m, o: m.LinearLR(o),
    "linear to zero": lambda m, o: m.LinearLR(o, 1.0, 0.0, 12),
    "exponential": lambda m, o: m.ExponentialLR(o, 0.8),
    "polynomial": lambda m, o: m.PolynomialLR(o, 12, 1.5),
    "cosine": lambda m, o: m.CosineAnnealingLR(o, 6, 0.01),
    "restarts": lambda m, o: m.CosineAnnealingWarmRestarts(o, 4),
    "longer restarts": lambda m, o: m.CosineAnnealingWarmRestarts(o, 2, 2, 0.01),
    "one cycle": lambda m, o: m.OneCycleLR(o, [1.0, 2.0], STEPS),
    "three phases": lambda m, o: m.OneCycleLR(o, 1.0, None, 3, 7, anneal_strategy="linear", three_phase=True),
    "sequential": lambda m, o: m.SequentialLR(
        o, [m.LinearLR(o, 0.1, total_iters=4), m.CosineAnnealingLR(o, 10), m.ConstantLR(o, 0.5, 3)], [4, 13]
    ),
    "chained": lambda m, o: m.ChainedScheduler([m.ConstantLR(o), m.ExponentialLR(o, 0.9), m.CosineAnnealingLR(o, 30)]),
    "plateau": lambda m, o: m.ReduceLROnPlateau(o, patience=1, cooldown=1, min_lr=[1e-3, 0]),
    "rising plateau": lambda m, o: m.ReduceLROnPlateau(o, "max", 0.5, 2, 0.6, "abs"),
}


def optimiser_in(library, kind="Adam"):
    first, second = (library.ones(1, requires_grad=True) for _ in range(2))
    return getattr(library.optim, kind)([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=0.1)


def history(scheduler, optimiser, steps):
    found = []
    for number in steps:
        optimiser.step()
        scheduler.step(*[METRICS[number]] * ("Plateau" in type(scheduler).__name__))
        found += scheduler.get_last_lr()
        for group in optimiser.param_groups:
            found += group["lr"], *group.get("betas", ()), group.get("momentum", 0)
    return found


@pytest.mark.parametrize(("name", "kind"), [*((name, "Adam") for name in SCHEDULES), ("one cycle", "SGD")])
def test_a_schedule_matches_pytorch(name, kind):
    found = []
    for library in (T, torch):
        scheduler = SCHEDULES[name](library.optim.lr_scheduler, optimiser := optimiser_in(library, kind))
        found.append([group["lr"] for group in optimiser.param_groups] + history(scheduler, optimiser, range(STEPS)))
    assert found[0] == pytest.approx(found[1], rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_saved_schedule_resumes(name, tmp_path):
    optimisers = optimiser_in(T), optimiser_in(T)
    first, second = (SCHEDULES[name](lr_scheduler, optimiser) for optimiser in optimisers)
    history(first, optimisers[0], range(9))
    T.save(first.state_dict(), tmp_path / "schedule")
    second.load_state_dict(T.load(tmp_path / "schedule"))
    optimisers[1].load_state_dict(optimisers[0].state_dict())
    assert second.get_last_lr() == first.get_last_lr()
    assert history(second, optimisers[1], range(9, STEPS)) == history(first, optimisers[0], range(9, STEPS))


def test_restarts_take_a_fraction_of_an_epoch():
    ours, theirs = (SCHEDULES["longer restarts"](x.optim.lr_scheduler, optimiser_in(x)) for x in (T, torch))
    for epoch in (0.5, 2.0, 7.25):
        ours.step(epoch), theirs.step(epoch)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_recorded_step_follows_a_schedule(device, frozen):
    x = T.zeros((), device=device, requires_grad=True)
    x.grad = T.ones((), device=device)
    scheduler = lr_scheduler.ExponentialLR(optimiser := T.optim.SGD([x], lr=1), 0.5)
    step = T.jit(optimiser.step, frozen=frozen)
    for _ in range(5):
        step()
        scheduler.step()
    assert (x.item(), step.recordings) == (-31 / 16, 1)


def test_bad_arguments_are_named():
    optimiser, m = optimiser_in(T), lr_scheduler
    for make, message in [
        (lambda: m.StepLR(optimiser_in(T), 2, last_epoch=3), "initial_lr"),
        (lambda: m.StepLR(optimiser, 0), "step_size >= 1"),
        (lambda: m.LambdaLR(optimiser, [abs] * 3), "3 items"),
        (lambda: m.LinearLR(optimiser, 0), "start_factor"),
        (lambda: m.OneCycleLR(optimiser, 1), "total_steps"),
        (lambda: history(m.OneCycleLR(optimiser, 1, 4), optimiser, range(5)), "for 4 steps"),
        (lambda: m.SequentialLR(optimiser, [m.ConstantLR(optimiser)], [1]), "milestone"),
        (lambda: m.ChainedScheduler([m.ConstantLR(optimiser), m.ConstantLR(optimiser_in(T))]), "one optimiser"),
        (lambda: m.ConstantLR(optimiser).load_state_dict(m.StepLR(optimiser, 1).state_dict()), "missing factor"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    with pytest.raises(kp.CaptureError, match="between steps"):
        T.jit(m.ConstantLR(optimiser).step, frozen=True)()
