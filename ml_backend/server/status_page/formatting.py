"""Text formats for counts and durations."""


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 task" or "1,200 tasks". `noun` must have a regular plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_task_counts(task_counts: dict[str, int]) -> str:
    """Return, for example, "3 tasks requested, 1 failed"."""
    return ", ".join(
        f"{format_count(count, 'task')} {state}" if index == 0 else f"{count:,} {state}"
        for index, (state, count) in enumerate(task_counts.items())
    )


def format_duration(seconds: float) -> str:
    """Return, for example, "4.2 s", "37 s", "2 min 5 s" or "1 h 3 min"."""
    if round(seconds, 1) < 10:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {whole_seconds} s" if minutes else f"{whole_seconds} s"
