"""The peak memory of the `text` config's student on SST-2, and on ten times as many texts."""

import tempfile
from pathlib import Path

import numpy as np

from experiments import common


def main():
    parser = common.parser(__doc__, "text_memory", data="SST-2's train.tsv")
    heading, *lines = Path(parser.parse_args().data).read_text(encoding="utf-8").splitlines()
    table = []
    for times in 1, 10:
        with tempfile.TemporaryDirectory() as folder:
            rows = [f"{line} {copy}" for copy in range(times) for line in lines]
            (file := Path(folder, "t.tsv")).write_text("\n".join([heading, *rows]), "utf-8")
            np.save(f"{folder}/t.npy", np.float32([[2, 4 * int(row[0])] for row in rows]))
            changes = {
                "workdir": f"{folder}/run",
                "data.source": file,
                "baseline": False,
                "teacher": {"logits": f"{folder}/t.npy"},
                "train": {"steps": 200, "batch_size": 32},
            }
            run = common.timed(
                "-m", "kdjax.train", "--config", "text", *common.assignments(changes)
            )
            megabytes = file.stat().st_size / 1e6
        table.append(
            [f"{len(rows):,}", f"{megabytes:.0f}", f"{run.peak_gb:.2f}", f"{run.seconds:.0f}"]
        )
    common.print_table(["texts", "file, MB", "peak, GB", "seconds"], table)


if __name__ == "__main__":
    main()
