"""Random training scripts give one process's results. `--programs` and `--first-program` choose the seeds."""

import dataclasses
from collections import Counter

import pytest
import torch
from support.kernels import threads
from support.program_models import STATEMENTS
from support.program_runs import REJECTED, compare_on_this_rank, first_difference, plain_notes
from support.programs import program

BATCH = 20
SUBSTITUTE = 10**9
"""What is added to the seed of a rejected program."""


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("--first-program")
        seeds = range(first, first + metafunc.config.getoption("--programs"))
        batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
        metafunc.parametrize("seeds", batches, ids=lambda batch: f"{batch[0]}-{batch[-1]}")


@pytest.fixture(autouse=True)
def _one_thread_and_own_generator():
    with threads(1), torch.random.fork_rng(devices=[]):
        yield


def problem_with(each, pool):
    try:
        differences = pool.run(compare_on_this_rank, each, timeout=60)
    except AssertionError as error:
        return str(error)
    if REJECTED in differences:
        return REJECTED
    return next((f"rank {rank}: {text}" for rank, text in enumerate(differences) if text), None)


def test_programs_give_one_process_results(ranks, seeds, record_property):
    """A program that plain PyTorch rejects is counted, and another takes its place."""
    failures, rejected = {}, 0
    for seed in seeds:
        for each in map(program, range(seed, seed + 5 * SUBSTITUTE, SUBSTITUTE)):
            if (problem := problem_with(each, ranks(each.ranks))) != REJECTED:
                break
            rejected += 1
        if problem:
            failures[each.seed] = f"{each}\n\n{problem}\n\nRun it alone with --first-program {each.seed} --programs 1"
    record_property("rejected", rejected)
    if failures:
        pytest.fail("\n\n".join([f"Programs {list(failures)} fail.", *failures.values()]), pytrace=False)


def accepted(seeds):
    return [each for each in map(program, seeds) if plain_notes(each) is not None]


def test_plain_pytorch_runs_nearly_all_programs_and_they_use_every_feature():
    programs = accepted(range(200))
    features = Counter(feature for each in programs for feature in each.features)
    wanted = {statement.__name__ for statement in STATEMENTS} | {
        *("global", "join", "local", "empty_join_batch", "empty_local_batch", "new_batch_size"),
        *("shared_weight", "aliased_weight", "frozen_parameter", "unused_parameter", "parameter_hook"),
        *("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook", "removed_hook"),
        *("activation_hook", "retain_grad", "autograd_grad", "loss_on_kept", "several_outputs", "submodule_call"),
        *("attribute", "class_attribute", "closure", "schedule", "change_before_backward"),
        *("two_forwards", "retain_graph", "create_graph"),
    }

    assert len(programs) >= 195
    assert {feature for feature in wanted if features[feature] < 3} == set()


def test_a_program_repeats_itself_and_a_slightly_wrong_gradient_is_noticed():
    for each in accepted(range(20)):
        want = plain_notes(each)
        wrong = each.source.replace("loss.backward()", "(loss + model.stem.weight.sum() * 1e-6).backward()")

        assert program(each.seed) == each
        assert first_difference(plain_notes(each), want) is None
        assert first_difference(plain_notes(dataclasses.replace(each, source=wrong)), want) is not None


@pytest.mark.parametrize("seed", [3338, 4290])
def test_rare_programs(ranks, seed):
    """A hook on a weight inside two reentrant checkpoints; a write to a view of which one rank holds nothing."""
    each = program(seed)
    assert problem_with(each, ranks(each.ranks)) is None
