"""Random traffic with images, over pools and budgets that barely hold them."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_runner import POISON, expected_output, fake_layout
from support.simulation import Simulation

from snugllm._config.media import MediaSpec, Modality
from snugllm._engine.media_limits import MediaLimits
from snugllm._engine.messages import EngineRequest
from snugllm._errors import RequestError
from snugllm._step import Media, Sampling

MAX_LEN = 260
SPEC = MediaSpec({"image": Modality(1, 2, 3, {}, most=9, bidirectional=True, whole=True)})

groups = st.tuples(st.sampled_from([None, 5, 17, 40]), st.sampled_from([16, 32, 48]))
layouts = st.lists(groups, min_size=1, max_size=3).map(lambda pairs: fake_layout(*pairs))


def random_prompt(rng, earlier):
    """Often an earlier one with more at its end, so that prefixes hit."""
    tokens, media = map(list, rng.choice(earlier))
    for _ in range(rng.randint(0, 2)):
        tokens += rng.choices(range(POISON), k=rng.choice([1, 9, 40]))
        length = rng.choice([1, 5, 30, 50, 90])
        media.append(Media("image", len(tokens), len(tokens) + length, bytes([rng.randrange(2)]), ()))
        tokens += [2] * length
    tokens.append(3)
    return (tokens, tuple(media)) if len(tokens) < MAX_LEN else random_prompt(rng, earlier[:1])


@settings(max_examples=50)
@given(
    layout=layouts,
    spare_slabs=st.sampled_from([0, 0, 2, 6, 40]),
    tokens=st.sampled_from([30, 52, 90, 400]),
    overlap=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_every_request_that_is_accepted_ends_and_no_chunk_cuts_an_image(
    layout, spare_slabs, tokens, overlap, seed
):
    rng, slabs = random.Random(seed), layout.slabs_per_request(MAX_LEN) + spare_slabs
    sim = Simulation(layout, slabs + 1, MAX_LEN, tokens=tokens, overlap=overlap, whole={"image"})
    limits, earlier, expected = MediaLimits(SPEC, tokens, layout, slabs), [((), ())], {}
    for name in map(str, range(10)):
        prompt, media = random_prompt(rng, earlier)
        try:
            limits.check(media)
        except RequestError:
            continue
        earlier.append((prompt, media))
        count = min(rng.choice([1, 20, 60]), MAX_LEN - len(prompt))
        expected[name] = expected_output(prompt, count)
        sim.scheduler.add(EngineRequest(name, prompt, count, Sampling(), media=media))
        for _ in range(rng.choice([0, 0, 1, 30])):
            sim.step()
    sim.drain()

    assert {name: sim.generated(name) for name in expected} == expected
    for step in sim.runner.steps:
        assert all(step.starts[chunk] + step.counts[chunk] >= item.end for chunk, item in step.media)
