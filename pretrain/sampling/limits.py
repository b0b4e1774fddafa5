"""How much one request may ask for. A command refuses more before it starts any work."""

from data_pipeline.errors import UserError

# All the samples of a request are held in memory.
MOST_SAMPLES = 1_000_000
MOST_SAMPLED_TOKENS = 2**26
MOST_REPORT_SAMPLES = 4096
MOST_DRAWS = 2**16


def check_sample_count(count: int, length: int) -> None:
    most = min(MOST_SAMPLES, MOST_SAMPLED_TOKENS // length)
    if count > most:
        raise UserError(
            f"{count:,} samples of {length:,} tokens are over the limit of {most:,}; lower "
            "--count, and ask again with another --seed for more"
        )
