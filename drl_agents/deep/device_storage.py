"""A copy of a replay buffer's observations in GPU memory."""

import numpy as np
import torch
from torch import Tensor


class DeviceArray:
    """Mirrors a ring buffer (steps, envs, ...), so that each row is uploaded once."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self._host = torch.from_numpy(array)
        self._device = torch.empty_like(self._host, device=device)
        self._uploaded_count = 0

    def take_rows(self, indices: Tensor, added_count: int) -> Tensor:
        """Return the transitions `indices`, after `added_count` rows were written in all."""
        capacity = len(self._host)
        start = max(self._uploaded_count, added_count - capacity)
        while start < added_count:
            rows = slice(start % capacity, min(start % capacity + added_count - start, capacity))
            self._device[rows].copy_(self._host[rows], non_blocking=True)
            start += rows.stop - rows.start
        self._uploaded_count = added_count
        return self._device.flatten(0, 1).index_select(0, indices)
