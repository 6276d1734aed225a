"""What one fault costs each contender. Cells that already have enough samples from this sitting are skipped."""

import argparse
import contextlib
import sys
import time

from benchmarks import faults
from benchmarks.contenders import CONTENDERS, FAULTS, NODES_LOST, for_each
from benchmarks.faults import NOTICE_S
from benchmarks.results import Results, parser
from benchmarks.runs import Run, RunEnded, fill


class Survey:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._results = Results(options.results, "downtime")
        self._rehearsal = options.slack != 1 or options.notice_s != NOTICE_S
        self.failed = False
        if not options.estimate:
            self._results.drop_other_sittings()
        if options.fresh and not options.estimate:
            self._results.drop(lambda old: old["contender"] in options.contenders and old["fault"] in options.faults)

    def missing(self, name: str, fault: str) -> int:
        """A wait that ran into the cap is not sat out again."""
        samples = self._results.samples(contender=name, fault=fault, rehearsal=self._rehearsal)
        if fault not in CONTENDERS[name].guesses_s or any(sample["outcome"] == "still stuck" for sample in samples):
            return 0
        return max(self._options.repeats - len(samples), 0)

    def print_estimate(self) -> None:
        total_s = 0.0
        for name in self._options.contenders:
            cells = {fault: seconds for fault in self._options.faults if (seconds := self._estimate_s(name, fault))}
            start_s = (35 if CONTENDERS[name].uses_ray else 12) * bool(cells)
            total_s += start_s + sum(cells.values())
            listing = ", ".join(f"{fault} {seconds:.0f} s" for fault, seconds in cells.items())
            print(f"{name:18} {(start_s + sum(cells.values())) / 60:5.1f} min  {listing}")
        print(f"about {total_s / 60:.0f} min if the contenders run one after another", flush=True)

    def _estimate_s(self, name: str, fault: str) -> float:
        if not (count := self.missing(name, fault)):
            return 0
        contender = CONTENDERS[name]
        if contender.guesses_s[fault] >= contender.cap_s:
            return contender.cap_s + 40
        new_nodes = NODES_LOST.get(fault, 0) * contender.uses_ray
        rest_s = 10 if contender.redoes_work else 7 if contender.uses_ray else 2
        notice_s = self._options.notice_s * (fault == "notice")
        renewal_s = 7 * new_nodes if contender.can_go_on_after(fault) else 35
        return count * (contender.guesses_s[fault] + rest_s + renewal_s + notice_s)

    def measure(self, name: str) -> None:
        """Round by round, so that an interrupted survey has something in each cell."""
        run: Run | None = None
        with contextlib.ExitStack() as stack:
            for _ in range(self._options.repeats):
                for fault in self._options.faults:
                    if not self.missing(name, fault):
                        continue
                    run = run or stack.enter_context(CONTENDERS[name].running(self._options.slack))
                    if not (recovered := self._take_sample(run, name, fault)):
                        self._results.keep_evidence(run.folder)
                    if not recovered or not CONTENDERS[name].can_go_on_after(fault):
                        stack.close()
                        run = None

    def _take_sample(self, run: Run, name: str, fault: str) -> bool:
        """Returns whether the run has recovered."""
        contender, options, began = CONTENDERS[name], self._options, time.time()
        try:
            run.tidy()
            fill(run.cluster, 4 if fault == "double" else 3)
            run.wait_for_rest()
            at_step = faults.step_for_fault(run, contender.redoes_work)
            sample = faults.measure(run, fault, at_step, contender.cap_s * options.slack, options.notice_s)
        except (RunEnded, TimeoutError) as error:
            print(f"{name} {fault}: no sample, since it went wrong before the fault: {error}", flush=True)
            self.failed = True
            return False
        circumstances = {"parallel": options.parallel, "rehearsal": self._rehearsal, "wall_s": time.time() - began}
        self._results.add({"contender": name, "fault": fault, **sample, **circumstances})
        shown = {key: round(value, 2) if isinstance(value, float) else value for key, value in sample.items()}
        print(f"{name} {fault} (took {circumstances['wall_s']:.0f} s): {shown}", flush=True)
        return sample["outcome"] == "recovered"


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    flags.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    flags.add_argument("--repeats", type=int, default=5, help="samples wanted in each cell, earlier ones included")
    flags.add_argument("--parallel", type=int, default=1, help="contenders at once, each on its own cluster")
    flags.add_argument("--estimate", action="store_true", help="only print how long it would take")
    flags.add_argument("--slack", type=int, default=1, help="rehearse, with the peers' timeouts so many times longer")
    flags.add_argument("--notice-s", type=float, default=NOTICE_S, help="rehearse, with a notice of another length")
    options = flags.parse_args(argv)
    survey = Survey(options)
    survey.print_estimate()
    if not options.estimate:
        for_each(options.contenders, survey.measure, options.parallel)
    return int(survey.failed)


if __name__ == "__main__":
    sys.exit(main())
