"""Which items each rank sees in each stack, on one and on two real processes."""

import json

import numpy as np
import pytest

import torch_compat as tc
from tests.support.programs import run, torchrun
from tests.torch_compat.trainers import recipes
from tests.torch_compat.trainers.scripts import BATCH, EPOCHS, SIZE, all_scripts

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "two processes"])
def world(request):
    return request.param


@pytest.fixture(scope="module")
def results(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    program = "-m", "tests.torch_compat.trainers.in_each_process", folder
    if world == 1:
        run(*program, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    else:
        torchrun(world, *program)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]
    return {
        part: {name: [rank[part][name] for rank in ranks] for name in ranks[0][part]}
        for part in ranks[0]
    }


@pytest.fixture
def seen(results):
    return results["recipes"]


# The same scripts with torch's samplers and with ours.


def virtues(ranks):
    if any(isinstance(outcome, str) for outcome in ranks):
        return set()
    first, again, resumed = zip(*ranks, strict=True)
    epochs = np.hstack(first)
    holds = {
        "runs": True,
        f"yields {epochs.size} items": True,
        "no item twice": all(len(set(epoch)) == len(epoch) for epoch in epochs),
        "fresh orders": len(np.unique(epochs, axis=0)) == EPOCHS,
        "repeats itself": first == again,
        "resumes": all(
            len(rest) == 1 and whole[-1][-len(rest[0]) :] == rest[0]
            for whole, rest in zip(first, resumed, strict=True)
        ),
    }
    return {name for name, value in holds.items() if value}


@pytest.mark.parametrize("script", list(map(str, all_scripts())))
def test_changing_the_import_makes_no_script_worse(results, script):
    ours, theirs = (results[library][script] for library in ("ours", "torch"))
    assert "runs" in virtues(theirs), theirs
    assert not virtues(theirs) - virtues(ours), ours


@pytest.mark.parametrize(
    ("script", "virtue"),
    [
        ("accelerate, random, generator by rank", "no item twice"),
        ("accelerate, weighted, break", "fresh orders"),
        ("accelerate, subset, next x len", "fresh orders"),
        ("ddp, distributed, a pass on rank 0", "no item twice"),
        ("ddp, distributed, a pass on rank 0, sets_epoch=False", "no item twice"),
        ("ddp, wrapped, a peek on rank 0", "no item twice"),
        ("plain, weighted, reseeded", "resumes"),
        ("plain, random", "resumes"),
        ("lightning, random, global by rank", "no item twice"),
        ("hf, random, generator by rank", "resumes"),
    ],
)
def test_the_comparison_is_with_scripts_that_torch_gets_right(results, script, virtue):
    assert virtue in virtues(results["torch"][script])


# The recipes, with a seed.


def after(world, epochs, steps=0):
    sampler = recipes.sampler()
    return np.ravel([list(sampler) for _ in range(EPOCHS)])[epochs * SIZE + steps * BATCH * world :]


def by_item(order, world):
    return order.reshape(-1, world).T.tolist()


def by_batch(order, world):
    return order.reshape(-1, world, BATCH).swapaxes(0, 1).reshape(world, -1).tolist()


@pytest.mark.parametrize(
    ("name", "epochs", "steps"),
    [
        ("lightning", 0, 0),
        ("lightning, batched", 0, 0),
        ("lightning, tensors", 0, 0),
        ("lightning, after seek, reloading", 0, 2),
        ("lightning, reloading, workers", 0, 0),
        ("lightning, mid-epoch", 1, 2),
        ("lightning, mid-epoch, workers", 1, 2),
        ("lightning, epoch's end", 1, 0),
        ("lightning, epoch's end, workers", 1, 0),
        ("lightning, no loader state", 1, 0),
        ("lightning, no loader state, workers", 1, 0),
        ("lightning, between epochs", 2, 0),
        ("lightning, between epochs, loader state", 2, 0),
        ("fabric", 0, 0),
        ("fabric, after seek", 1, 2),
        ("fabric, rolled back", 1, 2),
        ("fabric, after a look", 1, 2),
        ("lightning, hidden", 0, 0),
        ("fabric, mid-epoch", 1, 2),
        ("fabric, mid-epoch, workers", 1, 2),
        ("fabric, mid-epoch, set_epoch too", 1, 2),
        ("fabric, last batch", 2, 0),
        ("fabric, after the first epoch", 1, 0),
        ("fabric, after the first epoch, workers", 1, 0),
        ("fabric, after the second epoch", 2, 0),
    ],
)
def test_sharded(seen, world, name, epochs, steps):
    assert seen[name] == by_item(after(world, epochs, steps), world)


@pytest.mark.parametrize(
    ("name", "epochs", "steps"),
    [
        ("accelerate", 0, 0),
        ("accelerate, batched", 0, 0),
        ("accelerate, tensors", 0, 0),
        ("accelerate, tensors, resumed", 1, 0),
        ("accelerate, mid-epoch", 1, 2),
        ("accelerate, before 1.15", 2, 2),
        ("accelerate, after seek", 1, 2),
        ("accelerate, after a look", 1, 2),
        ("accelerate, load_state between epochs, workers", 1, 0),
        ("accelerate, rolled back", 1, 2),
        ("accelerate, seek to an epoch's end", 2, 0),
        ("accelerate, load_state and seek", 1, 2),
        ("accelerate, load_state and set_epoch", 1, 2),
    ],
)
def test_dealt_out_by_accelerate(seen, world, name, epochs, steps):
    if world == 1 and "tensors" in name:
        pytest.skip("on one process, Accelerate cannot prepare any loader with batch_size=None")
    assert seen[name] == by_batch(after(world, epochs, steps), world)


def test_hugging_face(seen, world):
    whole, resumed = map(list, zip(*seen["hugging face"], strict=True))
    assert whole == by_batch(after(world, 0), world)
    assert resumed == by_batch(after(world, 1, 2), world)


def test_lightning_splits_a_global_sampler_itself(seen, world):
    epochs = np.hstack(np.reshape(seen["lightning, global"], (world, EPOCHS, -1)))
    assert (np.sort(epochs) == np.arange(SIZE)).all()
    if world == 1:
        sampler = tc.RandomSampler(range(SIZE), seed=0)
        assert epochs.tolist() == [list(sampler) for _ in range(EPOCHS)]


def test_lightning_may_replace_a_plain_shuffle_inside_batches(seen, world):
    epochs = np.hstack(np.reshape(seen["lightning, batched without a seed"], (world, EPOCHS, -1)))
    assert (np.sort(epochs) == np.arange(SIZE)).all()


def test_a_data_parallel_group_that_is_not_the_world(seen, world):
    assert seen["lightning, one model on all ranks"] == [after(world, 0).tolist()] * world


@pytest.mark.parametrize("name", ["", ", seeded", ", seeded, workers"])
def test_a_cycling_loader_has_a_fresh_order_each_time(seen, world, name):
    passes = np.hstack(np.reshape(seen[f"lightning, cycling{name}"], (world, -1, 2 * BATCH)))
    assert len(np.unique(passes, axis=0)) == len(passes) == EPOCHS * SIZE // (2 * BATCH * world)
    assert (np.sort(passes) == np.arange(2 * BATCH * world)).all()


def test_a_cycling_loader_resumes(seen, world):
    whole, rest = (seen[f"lightning, cycling, {name}"][0] for name in ("seeded", "resumed"))
    assert len(rest) == len(whole) - (SIZE // world + 4 * BATCH)
    # On several ranks Lightning's wrapper hides the state, and only later epochs are the same.
    same = len(rest) if world == 1 else SIZE // world
    assert rest[-same:] == whole[-same:]


@pytest.mark.parametrize("stack", ["ddp", "fabric", "lightning", "accelerate", "hugging face"])
def test_evaluation_gives_the_values_of_one_process(seen, world, stack):
    assert seen[f"evaluation, {stack}"] == [list(range(recipes.EVALUATED))] * world


def test_gather(seen):
    assert all(agree == [True] * len(agree) for agree in seen["gather"])


def test_looks_at_an_unsharded_sampler_see_fresh_items(seen):
    assert np.min(seen["looks"]) > 350


@pytest.mark.parametrize(
    ("name", "text", "fewest_ranks"),
    [
        ("lightning, batched and replaced", "use_distributed_sampler=False", 2),
        ("lightning, split twice", "sharded already", 2),
        ("lightning, after seek", "reload_dataloaders_every_n_epochs=1", 1),
        ("fabric, after seek, global", "sampler.shard()", 2),
        ("accelerate, sharded", "global sampler", 2),
        ("accelerate, load_state alone", "seek(epoch, 0)", 1),
        ("hugging face, after seek", "resume_from_checkpoint", 1),
        ("gather, too few values", "one value an item", 1),
    ],
)
def test_traps_raise(seen, world, name, text, fewest_ranks):
    assert [text in outcome for outcome in seen[name]] == [world >= fewest_ranks] * world
