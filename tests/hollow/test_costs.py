"""What training at real widths takes of a borrowed GPU, beside what it takes of one's own."""

from pathlib import Path

import pytest

STEPS = Path(__file__).parent / "programs" / "steps.py"
MODELS = ["gpt2", "resnet50"]

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def costs(bench):
    direct = bench.directly(STEPS, bench.own_card.folder, *MODELS)
    borrowed = bench.borrowing(STEPS, bench.card.folder, *MODELS, "--fill", "0.9")
    return bench.printed(direct), bench.printed(borrowed)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("figure", "least"), [("peak", 2**31), ("launches", 500)])
def test_it_is_within_three_per_cent_of_direct_use(costs, model, figure, least):
    direct, borrowed = (side[model][figure] for side in costs)
    assert direct > least and borrowed == pytest.approx(direct, rel=0.03)


@pytest.mark.parametrize("model", MODELS)
def test_with_no_limit_the_worker_claims_nothing(costs, bench, model):
    assert (bench.card.folder / "claims").stat().st_size  # its first claim, as it starts, was counted
    assert costs[1][model]["claims"] == costs[1][f"{model} filled"]["claims"] == 0


@pytest.mark.parametrize("model", MODELS)
def test_a_card_that_is_nine_tenths_full_costs_at_most_two_waits_a_step(costs, model):
    filled = costs[1][f"{model} filled"]
    assert filled["full"] == pytest.approx(0.9, abs=0.005) and 1 <= filled["waits"] <= 2
