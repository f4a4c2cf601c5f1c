"""What storage must hold after a fault. It is read with PyArrow alone."""

import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import FileSelector

from s3_server import BUCKET


class StoredLog:
    def __init__(self, filesystem):
        self._filesystem, self._read = filesystem, set()
        self._rows = set()

    def lacks(self, rows):
        """Those of these (kind, episode, step) that are not stored."""
        for kind in ("decisions", "rewards"):
            everything = FileSelector(f"{BUCKET}/log/{kind}", recursive=True, allow_not_found=True)
            paths = {it.path for it in self._filesystem.get_file_info(everything)}
            for path in paths - self._read:
                if path.endswith(".parquet"):
                    with pq.ParquetFile(path, filesystem=self._filesystem) as file:
                        found = file.read(["episode_id", "step"]).to_pydict()
                    keys = zip(found["episode_id"], found["step"], strict=True)
                    self._rows.update((kind, *key) for key in keys)
            self._read |= paths
        return set(rows) - self._rows


def recorded_steps(folder, filesystem=None):
    """Every row of a job's dataset, in order. A shard that counted twice would show twice."""
    columns = ["eps_id", "t", "seed", "obs", "actions", "rewards"]
    table = ds.dataset(f"{folder}/steps", filesystem=filesystem).to_table(columns)
    return table.sort_by([("eps_id", "ascending"), ("t", "ascending")])
