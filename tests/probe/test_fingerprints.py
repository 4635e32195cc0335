"""A tensor's checksum follows its values and their order, and nothing else."""

import pytest
import torch

from ckptbench.probe.fingerprints import digests_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("size", [8, 512, 1021])
def test_any_reordering_changes_it(dtype, size):
    torch.manual_seed(0)
    square = (100 * torch.randn(size, size)).to(dtype)
    swapped = square.clone()
    swapped[0, :2] = square[0, :2].flip(0)
    others = (square.T, square.flip(0), square.flip(1), square.roll(1, 0), swapped)
    whole, copy, by_columns, *changed = digests_of(
        [square, square.clone(), square.T.clone().T, *others]
    )
    assert whole == copy == by_columns
    assert len({whole, *changed}) == 1 + len(others)


def test_it_takes_every_kind_of_tensor():
    from torchao.optim.subclass_8bit import OptimState8bit

    class Own(torch.Tensor):
        pass

    def kinds(values):
        packed = OptimState8bit.zeros(values.shape)
        packed.copy_(values)
        return [
            values.as_subclass(Own),
            values.to_sparse(),
            values > 0,
            values.sum(),
            torch.complex(values, values).conj(),
            torch.nested.nested_tensor([values[0], values[1, :9]], layout=torch.jagged),
            torch.quantize_per_tensor(values, 0.1, 0, torch.qint8),
            packed,
        ]

    one, other = torch.randn(2, 16, 256)
    assert digests_of(kinds(one)) == digests_of(kinds(one.clone()))
    assert not {*digests_of(kinds(one))} & {*digests_of(kinds(other))}
    assert (
        len(
            digests_of(
                [torch.empty(0), torch.empty(3, device="meta"), torch.nn.LazyLinear(2).weight]
            )
        )
        == 3
    )
