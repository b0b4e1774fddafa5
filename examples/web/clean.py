"""Clean WARC or WET files with datatrove, into OUT/text for `data-pipeline prepare`."""

import argparse
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor, SlurmPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.base import PipelineStep
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig

# datatrove's default hash passes `str` to xxhash, which refuses that from version 4.
MINHASH = dedup.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))


def stages(crawl: Path, suffix: str, out: Path, tasks: int) -> dict[str, tuple[int, list]]:
    """Return each stage's number of tasks and its steps, in the order in which they run."""
    filtered, signatures, pairs, copies = (
        str(out / "work" / name) for name in ("filtered", "signatures", "pairs", "copies")
    )
    clean: list[PipelineStep] = [WarcReader(str(crawl), glob_pattern=f"**/*{suffix}")]
    if suffix.startswith(".warc"):
        # A page that takes longer is dropped, and a busy machine can miss the default of 1 s.
        clean.append(Trafilatura(timeout=10))
    clean += [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.FineWebQualityFilter(),
        JsonlWriter(filtered),
    ]
    sign = [JsonlReader(filtered), dedup.MinhashDedupSignature(signatures, MINHASH)]
    match = [dedup.MinhashDedupBuckets(signatures, pairs, config=MINHASH)]
    cluster = [dedup.MinhashDedupCluster(pairs, copies, MINHASH)]
    keep = [JsonlReader(filtered), dedup.MinhashDedupFilter(copies), JsonlWriter(f"{out}/text")]
    # A copy is known by its task and position, so `sign` and `keep` must read the same files alike.
    return {
        "clean": (tasks, clean),
        "sign": (tasks, sign),
        "match": (MINHASH.num_buckets, match),
        "cluster": (1, cluster),
        "keep": (tasks, keep),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crawl", type=Path, help="a folder, which is searched with its subfolders")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--suffix", required=True, choices=[".warc.gz", ".warc", ".wet.gz", ".wet"])
    parser.add_argument("--tasks", type=int, default=1, help="shares that the files are dealt into")
    parser.add_argument("--workers", type=int, help="tasks at once (default: 1, or all on Slurm)")
    parser.add_argument("--slurm", metavar="PARTITION", help="submit jobs there, and do not wait")
    parser.add_argument("--time", default="12:00:00", help="the limit of each Slurm task")
    args = parser.parse_args()
    crawl, out = args.crawl.resolve(), args.out.resolve()

    files = sorted(map(str, crawl.rglob(f"*{args.suffix}")))
    if not files:
        parser.error(f"{crawl} holds no {args.suffix} files")
    # datatrove skips a finished task by its number alone, whatever files it would now get.
    plan, stored = "\n".join([f"--tasks {args.tasks}", *files]), out / "plan.txt"
    if not stored.exists():
        out.mkdir(parents=True, exist_ok=True)
        stored.write_text(plan)
    elif stored.read_text() != plan:
        parser.error(f"the files or --tasks differ from those in {stored}; choose a new --out")

    last = None
    for name, (tasks, steps) in stages(crawl, args.suffix, out, args.tasks).items():
        shared = {"tasks": tasks, "logging_dir": str(out / "logs" / name), "depends": last}
        if args.slurm:
            # Without `qos=""`, datatrove asks for one named "normal", which a cluster may lack.
            job = {"job_name": name, "partition": args.slurm, "time": args.time, "qos": ""}
            last = SlurmPipelineExecutor(steps, workers=args.workers or -1, **job, **shared)
        else:
            last = LocalPipelineExecutor(steps, workers=args.workers or 1, **shared)
    last.run()


if __name__ == "__main__":
    main()
