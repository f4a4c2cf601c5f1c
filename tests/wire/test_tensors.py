import torch

from policyserve.checkpoints.rllib.modules.device_arrays import move_together


def test_tensors_of_any_type_cross_as_one_buffer():
    tensors = [
        torch.arange(3, dtype=torch.uint8),
        torch.rand(2, 3).T,
        torch.tensor([[2**40]]),
        torch.tensor([True, False, True]),
    ]
    moved = move_together(tensors, "cpu")
    assert all(
        torch.equal(a, b) and a.dtype == b.dtype for a, b in zip(moved, tensors, strict=True)
    )
    assert len({tensor.untyped_storage().data_ptr() for tensor in moved}) == 1
