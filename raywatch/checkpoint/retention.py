"""Which checkpoints a run keeps."""

from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.scores import Score


def choose_kept(manifests: list[Manifest], keep: int, score: Score | None) -> list[Manifest]:
    """The `keep` best and the newest, in the order of Ray's `best_checkpoints`: the best, or else the newest, last."""
    newest_first = sorted(manifests, key=lambda each: each.serial, reverse=True)
    scores: dict[str, float] = {}
    seen = set()
    for each in newest_first if score else ():
        # A rescue may have saved the same weights again, which must not push out the second best.
        if score and (value := score.of(each.metrics)) is not None and (each.position.step, value) not in seen:
            seen.add((each.position.step, value))
            scores[each.name] = value

    def merit(each: Manifest) -> tuple[bool, float, int]:
        return each.name in scores, scores.get(each.name, 0.0), each.serial

    best = sorted(manifests, key=merit)[-max(1, keep) :]
    return sorted({each.name: each for each in (*best, *newest_first[:1])}.values(), key=merit)
