from types import SimpleNamespace
from unittest.mock import Mock

import torch

from tidegate.distributed.expert_parallel import ExpertParallel


def test_a_rank_skips_the_other_ranks_experts_and_what_was_skipped_already():
    local, cpu = Mock(), SimpleNamespace(is_gpu=False, torch_device=torch.device("cpu"))
    last_rank = ExpertParallel(local, cpu, 8, SimpleNamespace(rank=1, size=2))
    last_rank.on_demand(0, None, torch.tensor([[0, 4, 7, -1]]))
    assert local.on_demand.call_args.args[2].tolist() == [[-1, 0, 3, -1]]
