"""What `check` returns, and how it reads."""

import dataclasses
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

Kind = Literal[
    "non_finite",
    "wrong_derivative",
    "nonconvex_loss",
    "unused_parameters",
    "ignored_examples",
    "coupled_examples",
    "wrong_reduction",
]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, or one question that stayed open.

    Attributes:
        kind: A string such as "wrong_derivative". `check` lists them all.
        message: What is wrong, where, and what to do.
        paths: The leaves concerned, such as `params['encoder']['bias']`.
        examples: The indices of the examples concerned.
    """

    kind: Kind
    message: str
    paths: tuple[str, ...] = ()
    examples: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckReport:
    """The result of `check`. Print it.

    Attributes:
        findings: The faults. A healthy model has none.
        undecided: The questions that could not be answered, each with the reason.
        verified: The kinds of fault that were looked for and ruled out.
    """

    findings: tuple[Finding, ...]
    undecided: tuple[Finding, ...]
    verified: tuple[Kind, ...]

    def __str__(self) -> str:
        count = len(self.findings)
        blocks = [f"{count or 'No'} {'problem' if count == 1 else 'problems'} found."]
        blocks += [_paragraph(finding.kind, finding.message) for finding in self.findings]
        for reason in dict.fromkeys(question.message for question in self.undecided):
            kinds = ", ".join(other.kind for other in self.undecided if other.message == reason)
            blocks.append(_paragraph(f"Not decided: {kinds}", reason))
        if self.verified:
            blocks.append(_paragraph("Ruled out", ", ".join(self.verified) + "."))
        return "\n\n".join(blocks)


class Notes:
    """A report in the making."""

    def __init__(self) -> None:
        self._findings: list[Finding] = []
        self._undecided: list[Finding] = []

    def found(
        self, kind: Kind, message: str, paths: Iterable[str] = (), examples: Iterable[int] = ()
    ) -> None:
        self._findings.append(
            Finding(
                kind=kind, message=message, paths=tuple(paths), examples=tuple(map(int, examples))
            )
        )

    def undecided(self, kind: Kind, reason: str, paths: Iterable[str] = ()) -> None:
        self._undecided.append(Finding(kind=kind, message=reason, paths=tuple(paths)))

    def report(self) -> CheckReport:
        in_doubt = {note.kind for note in self._findings + self._undecided}
        verified = tuple(kind for kind in KINDS if kind not in in_doubt)
        return CheckReport(
            findings=tuple(self._findings), undecided=tuple(self._undecided), verified=verified
        )


def listing(items: Sequence[object], limit: int = 8) -> str:
    """Return "a, b and c"."""
    words = [str(item) for item in items]
    if len(words) > limit + 1:
        words = [*words[:limit], f"{len(words) - limit} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0].rstrip(".")


def _paragraph(heading: str, text: str) -> str:
    lines = textwrap.wrap(text, 86, break_long_words=False, break_on_hyphens=False)
    return "\n  ".join([heading, *lines])
