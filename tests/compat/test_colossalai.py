"""ColossalAI's checkpoints, loaded by real processes. test_distributed.py has the older layout."""

import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from torch import nn
from torch.testing import assert_close

from normfuse.compat.colossalai import LayerNorm1D


@pytest.fixture(scope="session")
def two():
    yield (started := Ranks(2))
    started.stop()


def checkpoint(seed):
    """What ColossalAI saves on each rank: its layer holds the norm as `module`."""
    torch.manual_seed(seed)
    original = nn.Sequential(nn.ModuleDict({"module": nn.LayerNorm(4)}))
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    return original.state_dict()


def assert_holds(model, state):
    x = torch.randn(3, 4)
    expected = torch.layer_norm(x, (4,), state["0.module.weight"], state["0.module.bias"])
    assert_close(model(x), expected)


def on_one_stage():
    first, model = dist.get_rank() == 0, nn.Sequential(LayerNorm1D(4, group=dist.group.WORLD))
    model.load_state_dict(checkpoint(1))
    assert_holds(model, checkpoint(1))
    model.load_state_dict(checkpoint(2) if first else {})  # only one rank read the file
    assert_holds(model, checkpoint(2))
    again = nn.Sequential(LayerNorm1D(4, group=dist.group.WORLD))
    again.load_state_dict(model.state_dict())
    assert_holds(again, checkpoint(2))

    for change, message in [
        ({"0.module.bias": None}, r'Missing key\(s\) in state_dict: "0.bias"'),
        ({"0.module.bias": torch.ones(5)}, r"size mismatch for 0.bias: .* \(5,\), expected \(4,\)"),
        ({"0.module.gain": torch.ones(4)}, r'Unexpected key\(s\) in state_dict: "0.module.gain"'),
        ({"0.weight": torch.ones(4)}, r'Unexpected key\(s\) in state_dict: "0.module.weight"'),
    ]:
        bad = {key: value for key, value in (checkpoint(3) | change).items() if value is not None}
        for given in (bad, bad if first else {}):
            with pytest.raises(RuntimeError, match=message):
                model.load_state_dict(given)
            assert_holds(model, checkpoint(2))


def test_both_layouts_load_under_tensor_parallelism(two):
    two(on_one_stage)


def on_two_stages():
    rank = dist.get_rank()
    stage = [dist.new_group([each]) for each in range(2)][rank]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = nn.Sequential(LayerNorm1D(4, group=stage))
        model.load_state_dict(checkpoint(rank))
        assert list(model.state_dict()) == ["0.weight", "0.bias"]
    assert_holds(model, checkpoint(rank))

    message = "rank 0 saves and loads it for all 2 ranks"
    with pytest.warns(UserWarning, match=message):
        model = nn.Sequential(LayerNorm1D(4))
    with pytest.warns(UserWarning, match=message):
        model.state_dict()
    with pytest.warns(UserWarning, match=message):
        model.load_state_dict(checkpoint(rank))
    assert_holds(model, checkpoint(rank))


def test_pipeline_stages_keep_their_own_weights_and_the_default_group_warns(two):
    two(on_two_stages)


@pytest.mark.filterwarnings("error")
def test_one_process():
    model, state = nn.Sequential(LayerNorm1D(4)), checkpoint(0)
    model.to("meta").load_state_dict(state, assign=True)
    assert_holds(model, state)
    assert list(state) == ["0.module.weight", "0.module.bias"]
    # The original trains a bias even so, and dropping it would change the output.
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"0.module.bias"'):
        nn.Sequential(LayerNorm1D(4, bias=False)).load_state_dict(state)
