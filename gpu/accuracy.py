"""The table of cases against float64. Its groups take turns, so that a short run sees them all."""

import itertools
import sys
from collections import defaultdict

from gpu.stage import Stage
from normfuse.tools.check.cases import CASES, Case
from normfuse.tools.check.outcome import outcome_of


def main(stage: Stage) -> bool:
    groups: dict[str, list[Case]] = defaultdict(list)
    for case in CASES:
        groups[case.group].append(case)
    cases = [case for turn in itertools.zip_longest(*groups.values()) for case in turn if case]
    cases = [case for case in cases if case.group != "rows"][:4] if stage.dry_run else cases
    write, shares = stage.journal("accuracy.jsonl"), []
    for case, (share, detail) in stage.in_parallel(outcome_of, cases, stage.deadline):
        write(case=str(case), group=case.group, passed=share <= 1, detail=detail)
        shares.append(share)
        if share > 1:
            print(f"FAILED {case}: {detail}")
    passed = sum(share <= 1 for share in shares)
    print(f"{len(shares)} of {len(cases)} cases ran, and {passed} passed")
    return 0 < passed == len(shares)


if __name__ == "__main__":
    sys.exit(not main(Stage.start()))
