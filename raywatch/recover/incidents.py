"""Follows each incident from its verdict to the first step after it."""

import itertools
import time
from dataclasses import replace

from raywatch.diagnose.advice import ADVICE
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.verdict import Verdict
from raywatch.record.incident import Incident
from raywatch.recover.attempt import Attempt
from raywatch.recover.news import News


class Incidents:
    """Faults that follow each other with no step between are open together, and share the downtime."""

    def __init__(self, run: str, news: News) -> None:
        self._run, self._news = run, news
        self._ids = itertools.count(news.journal.next_incident)
        self.open: list[Incident] = []
        self.why_redone = ""

    def begin(self, verdict: Verdict, attempt: Attempt | None, action: str, stacks: str, noticed_at: float) -> None:
        held = self.open.pop() if self.open and self.open[-1].action == "hold" else None
        began = attempt.fault_at(verdict) if attempt else noticed_at
        began = max([began, *(incident.time + (incident.detection_s or 0) for incident in self.open)])
        incident = Incident(
            id=held.id if held else next(self._ids),
            run=self._run,
            attempt=attempt.number if attempt else 0,
            time=began,
            cause=verdict.cause,
            ranks=verdict.ranks,
            node=attempt.seats[verdict.ranks[0]].node.address if attempt and verdict.ranks else None,
            step=attempt.step if attempt else self.open[-1].step if self.open else 0,
            summary=verdict.summary,
            evidence=verdict.evidence or (verdict.summary,),
            action=action,
            advice=verdict.advice or ADVICE[verdict.cause],
            stacks=stacks,
            detection_s=held.detection_s if held else round(max(noticed_at - began, 0.0), 3),
        )
        self.open.append(incident)
        self._news.journal.incident(incident)

    def amend(self, **changes: object) -> None:
        self.open[-1] = replace(self.open[-1], **changes)  # type: ignore[arg-type]
        self._news.journal.incident(self.open[-1])

    def call_for_person(self, action: str, note: str) -> None:
        self.amend(action=action, note=note, needs_person=True)
        self._news.announce(self.open[-1])

    def give_up(self, reason: str) -> None:
        for incident in self.open[:-1]:
            self._news.announce(incident)
        self.call_for_person("gave_up", f"giving up: {reason}")
        self.open = []

    def alert(self, summary: str, step: int, since: float, action: str) -> None:
        """No progress for long. It is no fault of its own, so the journal has it as a warning."""
        self._news.journal.emit("warning", key=f"no progress at {step}", message=summary)
        blank = Incident(0, self._run, 0, since, Cause.UNKNOWN, (), None, step, summary, (summary,), action)
        base = self.open[-1] if self.open else blank
        self._news.announce(replace(base, summary=summary, action=action, needs_person=True))

    def close(self, at: float | None, resumed_step: int) -> None:
        """Training goes on. `at` is the Unix time of its first step."""
        ends = [*(incident.time for incident in self.open[1:]), at or time.time()]
        redone = max(max((incident.step for incident in self.open), default=0) - resumed_step, 0)
        for incident, end in zip(self.open, ends, strict=False):
            why = f"steps were redone because {self.why_redone}" if redone and self.why_redone else ""
            closed = replace(
                incident,
                downtime_s=round(max(end - incident.time, 0.0), 3),
                steps_redone=redone,
                resumed_step=resumed_step,
                note="\n".join(filter(None, [why, incident.note])),
                needs_person=False,
            )
            self._news.journal.incident(closed)
            self._news.announce(closed)
            redone = 0
        self.open, self.why_redone = [], ""
