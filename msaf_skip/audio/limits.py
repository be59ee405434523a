"""The limits on a recording's duration and sample rate, for files and arrays alike."""

from msaf_skip.errors import MsafSkipError

MAX_HOURS = 12
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768_000


def exceeds_max_duration(seconds: float) -> bool:
    return seconds > MAX_HOURS * 3600


def validate_max_duration(seconds: float, name: object) -> None:
    if exceeds_max_duration(seconds):
        raise MsafSkipError(f"{name}: longer than the limit of {MAX_HOURS} hours; split it first")


def validate_sample_rate(rate: float, name: object) -> None:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise MsafSkipError(
            f"{name}: {rate} is not a sample rate from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
        )
