"""Runs the `text` config with several seeds on SST-2 and Banking77."""

from pathlib import Path

from experiments import common

SST2 = {"teacher.weights": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
JOBS = {
    "sst2-500": ("sst2", SST2 | {"data.labelled": 500}),
    "sst2-all": ("sst2", SST2),
    "banking77-770": ("banking77", {"data.labelled": 770}),
}


def main():
    parser = common.parser(__doc__, "text_jobs", data="the folder that holds sst2 and banking77")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    jobs = {
        name: changes | {"data.source": Path(given.data, folder)}
        for name, (folder, changes) in JOBS.items()
        if name in given.only
    }
    common.compare_roles("text", jobs, given.workdir.absolute(), given.seeds)


if __name__ == "__main__":
    main()
