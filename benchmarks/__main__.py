"""Measures each target beside its baseline, in one sitting. It needs root, 22 GB of memory and an idle machine."""

import sys
import time

from benchmarks.parts import PARTS
from benchmarks.results import FOLDER, Results, parser
from benchmarks.sitting import Sitting

RELEASE = "82f81f7"


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help="what to measure")
    flags.add_argument("--minutes", type=float, default=18, help="parts for which this leaves no time are left out")
    flags.add_argument("--release", default=RELEASE, help="the commit that the small figures are compared with")
    flags.add_argument("--trial", action="store_true", help="try the parts out, with a small model and few steps")
    options = flags.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        flags.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    results = Results(
        options.results / "trial" if options.trial and options.results == FOLDER else options.results, "sitting"
    )
    results.drop() if options.fresh else results.drop_other_sittings()
    end, undone = time.monotonic() + 60 * options.minutes, []
    sitting = Sitting(results, options.release, options.trial)
    for name in options.parts:
        part, began = PARTS[name], time.monotonic()
        if end - began < 0.75 * part.usual_s:
            print(f"{name}: no time is left for it", flush=True)
            undone.append(name)
            continue
        # A part that is stuck must leave time for the others.
        seconds = min(end - began, 2 * part.usual_s + (300 if options.trial else 30))
        if not sitting.measure(name, part.measure, seconds):
            undone.append(name)
    if undone:
        print(f"Not done. To add them: python -m benchmarks {' '.join(undone)}")
    return int(bool(undone))


if __name__ == "__main__":
    sys.exit(main())
