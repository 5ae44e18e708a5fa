"""The contracts of the parts of a table."""

import uuid
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...tensors.files import read_model
from .contract import KIND, Contract


class DeviceContract(Contract):
    family = "ps_cache"
    name: ClassVar[str] = KIND
    """The name to build it with."""

    def test_rows_come_back_as_they_were_put(self) -> None:
        container = self.container()
        container.ps_cache.register(self.name, type(self).implementation, replace=True)
        device = container.ps_cache(self.name)
        values = np.arange(12, dtype=np.float32).reshape(3, 4)
        rows = device.allocate(5, 4)
        device.scatter(rows, np.array([4, 0, 2]), device.to_device(values))
        block = device.gather(rows, np.array([2, 4, 2]), 3)
        device.scatter(rows, np.array([2]), device.to_device(values[:1]))
        device.synchronize()
        np.testing.assert_array_equal(device.to_host(block), values[[2, 0, 2], :3], strict=True)
        assert device.to_host(device.gather(rows, np.empty(0, np.int64), 4)).shape == (0, 4)


class _TableContract(Contract):
    setting: ClassVar[str]

    def test_the_capacity_does_not_change_a_tables_rows(self, tmp_path: Path) -> None:
        ids = np.array([0, -1, 2**63 - 1, -(2**63), 7, 7])
        results = []
        for capacity in 1, 100:
            table = {"dim": 3, "capacity": capacity, "optimizer": "adam", self.setting: self.choice}
            container = self.container(tables={f"t{uuid.uuid4().hex}": table}, job={"state_dir": tmp_path})
            with container.embedding_table(*container.checked().tables) as rows:
                first = rows.pull(ids)
                for _ in range(3):
                    rows.push(ids, np.ones((6, 3)))
                    rows.flush()
                results.append(rows.pull(ids) - first)
                rows.export_to(tmp_path / "rows")
                assert set(read_model(tmp_path / "rows")["ids"]) == set(ids)
        np.testing.assert_allclose(results, -3e-3, rtol=1e-2)


class StoreContract(_TableContract):
    family = "row_stores"
    setting = "store"


class InitializerContract(_TableContract):
    family = "initializers"
    setting = "init"
