"""The account that `convert` returns: what it did, and why."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(repr=False)
class Account:
    """What `convert` did to a model. It prints as a table.

    `converted` maps a module's name to what became of it, and `left` to why it was left as it was. `share` is the part
    of the model's matrix work that runs in FP8, from 0 to 1.
    """

    precision: str
    converted: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    share: float = 0.0

    def __repr__(self) -> str:
        lines = [f"Converted {len(self.converted)} modules and left {len(self.left)}. {self.precision}"]
        percent = round(100 * self.share) if self.share in (0, 1) else min(max(round(100 * self.share), 1), 99)
        lines.append(f"FP8 covers {percent}% of the model's matrix work.")
        for title, entries in (("Converted", self.converted), ("Left as they were", self.left)):
            if entries:
                lines += ["", f"{title}:", *table(entries)]
        notes = [f"The pattern {pattern!r} matches no module." for pattern in self.unmatched] + self.notes
        return "\n".join([*lines, *([""] if notes else []), *notes])


def table(entries: dict[str, str]) -> list[str]:
    """Returns the lines of a table, with one row for all the modules that differ only in their layer's number."""
    starred = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1) for name in entries}
    counts = Counter((starred[name], text) for name, text in entries.items())
    rows: dict[tuple[str, str], None] = {}
    for name, text in entries.items():
        count = counts[starred[name], text]
        label = f"{starred[name]} ({count})" if count > 1 else name or "(the model)"
        rows[label if label.isprintable() else ascii(label), text] = None
    width = max(len(label) for label, _ in rows)
    return [f"  {label:{width}}  {text}" for label, text in rows]
