"""What the lender checks before a fused attention kernel follows a borrower's indices. On the CPU a check raises."""

import pytest
import torch

from neargpu.worker.engines.pytorch.attention import guarded


def starts(*values):
    return torch.tensor(values, dtype=torch.int32)


PACKED = torch.zeros(10, 2, 8)
FORWARD = {
    "query": PACKED,
    "key": PACKED,
    "cum_seq_q": starts(0, 4, 10),
    "cum_seq_k": starts(0, 4, 10),
    "max_q": 6,
    "max_k": 6,
}
PAGED = FORWARD | {
    "key": torch.zeros(3, 4, 2, 8),
    "block_table": torch.tensor([[0, 1], [2, 0]]),
    "seqused_k": starts(8, 3),
}
BACKWARD = FORWARD | {
    "out": PACKED,
    "logsumexp": torch.zeros(2, 10),
    "dropout_p": 0.1,
    "rng_state": torch.zeros(2).long(),
}


def call(arguments):
    return guarded(lambda **named: (named["query"], 7), "_flash_attention_forward", [])(**arguments)


@pytest.mark.parametrize("arguments", [FORWARD, PAGED, BACKWARD, FORWARD | {"seqused_k": starts(4, 6)}])
def test_sound_arguments_pass_and_a_number_among_the_results_becomes_none(arguments):
    assert call(arguments) == [PACKED, None]


@pytest.mark.parametrize(
    "arguments",
    [
        FORWARD | {"cum_seq_q": starts(0, 5, 11)},
        FORWARD | {"cum_seq_k": starts(-1, 4, 10)},
        FORWARD | {"cum_seq_k": starts(0, 6, 4)},
        FORWARD | {"cum_seq_k": starts(0, 6)},
        FORWARD | {"max_q": 5},
        FORWARD | {"seqused_k": starts(4, 7)},
        PAGED | {"block_table": torch.tensor([[0, 3], [2, 0]])},
        PAGED | {"block_table": torch.tensor([[0, 1]])},
        PAGED | {"seqused_k": starts(9, 3)},
        BACKWARD | {"logsumexp": torch.zeros(2, 9)},
        BACKWARD | {"out": PACKED[1:]},
        BACKWARD | {"rng_state": torch.zeros(1).long()},
    ],
)
def test_whatever_would_lead_a_kernel_out_of_its_tensors_stops_it(arguments):
    with pytest.raises(RuntimeError, match=r"out of range|Pass what the forward pass returned"):
        call(arguments)
