"""`offload` with more tensors than the card holds."""

import torch
from support import MIB, assert_same_bits

from teraio_lightning import offload


def test_a_model_is_moved_to_the_gpu_and_comes_back_whole(capsys):
    net = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(20)))
    before = [p.detach() * 2 for p in net.parameters()]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(256 * MIB / torch.cuda.mem_get_info()[1])
    try:
        with offload(offload_dirs="ssd") as run, torch.no_grad():
            assert run.stats.budget_bytes == 0
            state = net.to("cuda").state_dict()
            for parameter in net.parameters():
                parameter.mul_(2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.stats.ssd_written_bytes > 64 * MIB and "move to the CPU" in capsys.readouterr().err
    assert all(tensor.is_cpu for tensor in (*net.parameters(), *state.values()))
    assert_same_bits((list(net.parameters()), list(state.values())), (before, before))


def test_a_model_that_is_on_the_card_before_offloading_starts_may_exceed_the_budget():
    """The batch's upload comes before the model's first call, which is when its weights are adopted."""
    net = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(24))).cuda().requires_grad_(False)
    expected = net(torch.ones(4, 2048).cuda()).cpu()
    with offload(memory_budget=300 * MIB, offload_dirs="ssd") as run:
        net[-1].requires_grad_(True)
        (result := net(torch.ones(4, 2048).cuda())).sum().backward()
        assert_same_bits(result.detach().cpu(), expected)
        assert run.stats.ssd_written_bytes > 64 * MIB
