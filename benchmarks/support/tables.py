"""Markdown tables for benchmark results."""


def print_table(header: str, rows: list[list[str]]) -> None:
    """Print a Markdown table. `header` holds the column names, separated by `|`."""
    column_names = header.split("|")
    for row in (column_names, ["---"] * len(column_names), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
