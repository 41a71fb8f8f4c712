"""What an audit found."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from sparknorm.core.records import encode


@dataclass(frozen=True)
class Finding:
    """One difference. `expected` is the prototxt's value, and `actual` the model's."""

    severity: Literal["error", "warning"]
    layer: str
    field: str
    expected: Any
    actual: Any
    message: str


@dataclass(frozen=True)
class Report:
    """All the findings. `str(report)` is a table.

    Attributes:
        checked: How many of the prototxt's layers were looked for.
        ignored: How many were left out on request.
    """

    findings: tuple[Finding, ...]
    checked: int
    ignored: int

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """The report as plain values, ready for `json.dumps`."""
        findings = [encode(asdict(finding)) for finding in self.findings]
        return {
            "ok": self.ok,
            "checked": self.checked,
            "ignored": self.ignored,
            "findings": findings,
        }

    def __str__(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        summary = (
            f"layers checked: {self.checked}, ignored: {self.ignored}; "
            f"errors: {errors}, warnings: {len(self.findings) - errors}"
        )
        if not self.findings:
            return summary
        rows = [("severity", "layer", "field", "prototxt", "model")]
        rows += [
            (f.severity, f.layer, f.field, str(f.expected), str(f.actual)) for f in self.findings
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, summary])
